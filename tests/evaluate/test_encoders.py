"""The ViTs of CLIP, SigLIP and DINOv2 under a user's own head, and designs that only resemble them."""

import pytest
import torch
import torch.nn.functional as F
from networks import Apply
from test_delta import assert_follows_the_model
from test_transformers import CPU, assert_estimates_follow_the_gain, randomised, timm_vit
from torch import nn

import engine
from engine.evaluate.job import Job
from engine.evaluate.placed import PlacedModel
from engine.evaluate.vit.exact import DeltaTokenEvaluator, DenseTokenEvaluator
from engine.evaluate.vit.gpu import HalfTokenEvaluator
from engine.evaluate.vit.plan import make_token_plan
from engine.models.modes import arithmetic, isolated

SHAPE = (3, 32, 32)
SIZES = {"hidden_size": 32, "num_hidden_layers": 2, "num_attention_heads": 2, "intermediate_size": 48}
VISION = SIZES | {"image_size": 32, "patch_size": 8}


class ZeroShot(nn.Module):
    def __init__(self, encoder, embed=lambda encoder, x: encoder(x), width=32):
        super().__init__()
        self.encoder, self.embed = encoder, embed
        self.register_buffer("texts", F.normalize(torch.randn(7, width)))
        self.register_buffer("mean", torch.tensor([0.48, 0.46, 0.41]).view(3, 1, 1))

    def forward(self, x):
        embedding = self.embed(self.encoder, (x - self.mean) / 0.27)
        embedding /= embedding.norm(dim=-1, keepdim=True)
        return 10 * embedding @ self.texts.T


class OpenAiViT(nn.Module):
    """As in OpenAI's package and in open_clip, on nn.MultiheadAttention."""

    def __init__(self, batch_first=False, activation=lambda x: x * torch.sigmoid(1.702 * x), **attending):
        super().__init__()
        self.batch_first, self.activation, self.attending = batch_first, activation, attending
        self.patches = nn.Conv2d(3, 32, 8, 8, bias=False)
        self.token, self.places = nn.Parameter(torch.randn(1, 1, 32)), nn.Parameter(torch.randn(17, 32))
        self.entry, self.exit = nn.LayerNorm(32), nn.LayerNorm(32)
        self.blocks = nn.ModuleList(self.block() for _ in range(2))

    def block(self):
        attention = nn.MultiheadAttention(32, 2, batch_first=self.batch_first)
        return nn.ModuleList([nn.LayerNorm(32), attention, nn.LayerNorm(32), nn.Linear(32, 48), nn.Linear(48, 32)])

    def forward(self, x):
        x = torch.cat([self.token.expand(x.shape[0], -1, -1), self.patches(x).flatten(2).permute(0, 2, 1)], 1)
        x = self.entry(x + self.places)
        x = x if self.batch_first else x.permute(1, 0, 2)
        for norm, attention, second_norm, expand, contract in self.blocks:
            normed = norm(x)
            x = x + attention(normed, normed, normed, **self.attending)[0]
            x = x + contract(self.activation(expand(second_norm(x))))
        return self.exit(x[:, 0] if self.batch_first else x[0])


def hugging_face(model, config, **options):
    transformers = pytest.importorskip("transformers")
    return getattr(transformers, model)(getattr(transformers, config)(**options))


def clip_with_its_texts():
    words = SIZES | {"vocab_size": 9, "bos_token_id": 0, "eos_token_id": 8}
    model = hugging_face("CLIPModel", "CLIPConfig", vision_config=VISION, text_config=words, projection_dim=32)
    return ZeroShot(model, lambda clip, x: clip.get_image_features(x).pooler_output)


def eager_clip():
    options = VISION | {"projection_dim": 32, "attn_implementation": "eager", "hidden_act": "gelu_new"}
    model = hugging_face("CLIPVisionModelWithProjection", "CLIPVisionConfig", **options)
    return ZeroShot(model, lambda clip, x: clip(x).image_embeds)


def siglip():
    model = hugging_face("SiglipVisionModel", "SiglipVisionConfig", **VISION)
    return ZeroShot(model, lambda encoder, x: encoder(x).pooler_output)


def dinov2(kind, **options):
    options |= VISION | {"image_size": 48, "num_labels": 7, "layerscale_value": 0.7}  # its places are resized
    model = hugging_face(f"{kind}ForImageClassification", f"{kind}Config", **options)
    return Apply(lambda x, model: model(x).logits, model)


def unfused_timm_clip():
    model = timm_vit(pre_norm=True, act_layer="quick_gelu")
    for block in model.blocks:
        block.attn.fused_attn = False
    return Apply(lambda x, model: model(x.flip(1).clamp(-9, 9)), model)


def on_the_last_two_blocks():
    def forward(x, model, head):
        tapped = model.get_intermediate_layers(x, 2, return_prefix_tokens=True, norm=True)
        return head(torch.cat([prefix[:, 0] for _, prefix in tapped], 1))

    return Apply(forward, timm_vit(init_values=0.5, reg_tokens=4, no_embed_class=True), nn.Linear(64, 7))


# Each with the number of its planned blocks, and of the tokens that its head reads.
ENCODERS = {
    "transformers CLIP": (clip_with_its_texts, 2, 1),
    "transformers CLIP, eager, with GELU written out": (eager_clip, 2, 1),
    "transformers SigLIP": (siglip, 2, 16),
    "transformers DINOv2": (lambda: dinov2("Dinov2"), 2, 17),
    "transformers DINOv2, registers, eager": (
        lambda: dinov2("Dinov2WithRegisters", attn_implementation="eager"),
        2,
        21,
    ),
    "timm CLIP, unfused, on BGR": (unfused_timm_clip, 3, 1),
    "timm SigLIP": (lambda: timm_vit(global_pool="map", class_token=False, act_layer="gelu_tanh"), 3, 16),
    "timm DINOv2, with a head on two blocks": (on_the_last_two_blocks, 2, 21),
    "tokens first": (lambda: ZeroShot(OpenAiViT(need_weights=False)), 2, 1),
    "batch first, with attention's weights": (lambda: ZeroShot(OpenAiViT(batch_first=True)), 2, 1),
}


def planned(model, device=CPU):
    job = Job(PlacedModel(engine.Classifier(randomised(model), SHAPE, 0.5, 0.8), device), 3, 1, speculation=3)
    return job, job.model.plan(make_token_plan)


@pytest.mark.parametrize("name", ENCODERS)
def test_an_encoder_is_planned_followed_and_screened(name):
    make, blocks, read = ENCODERS[name]
    with isolated():
        job, plan = planned(make())
        assert (len(plan.blocks), plan.read) == (blocks, read)
        assert_follows_the_model(job, DenseTokenEvaluator(job, plan, "fp32"))
        assert_estimates_follow_the_gain(job.model)


def test_bf16_differences_pass_through_a_first_norm():
    with isolated():
        job, plan = planned(ZeroShot(OpenAiViT()))
        evaluator, image = DeltaTokenEvaluator(job, plan), torch.rand(1, *SHAPE)
        base, changed = evaluator.begin(image, torch.tensor([0])), image.clone()
        changed.view(-1)[77] += 0.05
        true_change = job.plain_logits(changed) - job.plain_logits(image)
        change = evaluator.query(torch.tensor([[77]]), changed.view(1, -1)[:, [77]]) - base
    assert (change - true_change).norm() < 0.02 * true_change.norm()


@pytest.mark.parametrize("name", ["tokens first", "transformers SigLIP"])
def test_the_fp16_kernels_follow_an_encoder(name, gpu):
    with isolated(), arithmetic(gpu):
        job, plan = planned(ENCODERS[name][0](), gpu)
        assert_follows_the_model(job, HalfTokenEvaluator(job, plan), rounds=3, share=5e-3)


LOOKALIKES = {
    "a clamp that seldom acts": lambda: OpenAiViT(activation=lambda x: F.gelu(x).clamp(max=20)),
    "another slope": lambda: OpenAiViT(activation=lambda x: x * torch.sigmoid(1.7 * x)),
    "a mask": lambda: OpenAiViT(need_weights=False, attn_mask=-0.001 * torch.eye(17)),
    "rounded pixels": lambda: Apply(lambda x, model: model((x * 4096).round() / 4096), OpenAiViT()),
}


@pytest.mark.parametrize("name", LOOKALIKES)
def test_what_the_start_up_check_could_miss_gets_no_plan(name):
    with isolated():
        assert planned(LOOKALIKES[name]())[1] is None

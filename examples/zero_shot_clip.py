"""Is zero-shot CLIP harder to fool than a supervised ResNet-50? `python zero_shot_clip.py [STEPS]`

It needs `pip install open_clip_torch`. The default of 10,000 steps is meant for a GPU.
"""

import sys

import open_clip
import torch

import engine

CLIP = "hf-hub:timm/resnet50_clip.openai"
TARGETS = ["goldfish", "peacock", "zebra", "school bus", "manhole cover", "strawberry"]


class ZeroShot(torch.nn.Module):
    """A class's logit is the image's likeness to its prompt."""

    def __init__(self, clip, tokens):
        super().__init__()
        self.encoder = clip.visual
        with torch.no_grad():
            texts = torch.cat([clip.encode_text(part, normalize=True) for part in tokens.split(50)])
            self.register_buffer("texts", clip.logit_scale.exp() * texts)

    def forward(self, images):
        return torch.nn.functional.normalize(self.encoder(images)) @ self.texts.T


def zero_shot(labels):
    clip = open_clip.create_model(CLIP).eval()
    tokens = open_clip.tokenize([f"a photo of a {label.partition(',')[0]}" for label in labels])
    scaling = open_clip.get_model_preprocess_cfg(clip)
    model = ZeroShot(clip, tokens)
    return engine.Classifier(model, (3, 224, 224), scaling["mean"], scaling["std"], labels=labels, name="CLIP")


def compare_with(supervised, steps, seeds):
    models = (supervised, zero_shot(supervised.labels))
    return engine.compare({model.name: engine.run_seeds(model, seeds, T=steps, targets=TARGETS) for model in models})


if __name__ == "__main__":
    steps = int(sys.argv[1]) if sys.argv[1:] else 10_000
    comparison = compare_with(engine.Classifier("timm/resnet50.tv_in1k"), steps, seeds=3)
    print(comparison.summary())
    comparison.save("comparison")

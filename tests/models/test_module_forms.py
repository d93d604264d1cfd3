"""Modules as people have them: exported, scripted, frozen, in half precision, quantised, or for one image."""

import copy

import pytest
import torch
import torchscript
from networks import Apply, small_cnn
from torch import nn

import engine
from engine import Classifier, SpoofError

SHAPE = (3, 12, 10)
IMAGES = torch.rand(4, *SHAPE, generator=torch.Generator().manual_seed(1))
FREE_BATCH = ({0: torch.export.Dim("n", max=5)},)
FORMS = {
    "exported": lambda model: torch.export.export(model, (IMAGES,), dynamic_shapes=FREE_BATCH).module(),
    "a program for four images": lambda model: torch.export.export(model, (IMAGES,)),
    "exported for one image": lambda model: torch.export.export(model, (IMAGES[:1],)).module(),
    "around an exported one": lambda model: nn.Sequential(FORMS["exported for one image"](model)),
    "scripted": torchscript.script,
    "frozen": lambda model: torchscript.freeze(torchscript.trace(model, IMAGES)),
    "reshapes to one image": lambda model: Apply(lambda x, cnn: cnn[5](cnn[:4](x).reshape(1, -1)), model),
    "takes the first image": lambda model: Apply(lambda x, cnn: cnn(x[:1])[0], model),
}

pytestmark = pytest.mark.filterwarnings("ignore:`torch.jit", "ignore:torch.ao", "ignore:Please use quant_min")


@pytest.mark.parametrize("form", FORMS)
def test_each_form_gives_the_plain_modules_numbers(form):
    model = small_cnn()
    classifier = Classifier(FORMS[form](model), SHAPE)
    result = engine.spoof(classifier, 20, device="cpu")
    assert torch.equal(result.images, engine.spoof(Classifier(model, SHAPE), 20, device="cpu").images)
    torch.testing.assert_close(result.logits, model(result.images))
    found = engine.pgd(classifier, IMAGES, targets=1, steps=10, device="cpu")
    assert found.success.all()
    torch.testing.assert_close(found.logits, model(found.images))


def test_a_module_for_one_batch_size_gets_whole_batches():
    model = small_cnn()
    fixed = Apply(lambda x, cnn: cnn(x.reshape(4, *SHAPE)), model)
    with pytest.raises(SpoofError, match="max_batch"):
        Classifier(fixed, SHAPE)
    result = engine.spoof(Classifier(fixed, SHAPE, max_batch=4), 20)
    torch.testing.assert_close(result.logits, model(result.images))


def test_an_exported_module_states_its_shape():
    assert Classifier(FORMS["exported"](small_cnn())).input_shape == SHAPE


def test_a_module_for_any_size_must_be_given_one():
    model = nn.Sequential(nn.Conv2d(3, 4, 1), nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(4, 5))
    with pytest.raises(SpoofError, match=r"several sizes.*input_shape"):
        Classifier(model)


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
@pytest.mark.parametrize("form", ["plain tensor", "casts", "frozen"])
def test_a_module_in_half_precision(dtype, form):
    body, text = small_cnn().to(dtype), torch.eye(6, dtype=dtype).flip(0)
    if form == "plain tensor":
        model = Apply(lambda x, cnn: cnn(x.to(cnn[0].weight.dtype)) @ text, body)
    elif form == "casts":
        model = Apply(lambda x, cnn: cnn(x.to(dtype)), body)
    else:
        model = torchscript.freeze(torchscript.script(body))
    result = engine.spoof(Classifier(model, SHAPE), 20, device="cpu")
    said = torch.cat([model(image[None].to(dtype)) for image in result.images])
    torch.testing.assert_close(result.logits, said.float())
    assert body[0].weight.dtype is dtype


class Counting(nn.Sequential):
    def forward(self, x):
        self.seen += len(x)
        self.brightest = torch.maximum(self.brightest, x.detach().amax())
        return super().forward(x)


def counting():
    model = Counting(*small_cnn()).eval()
    model.register_buffer("seen", torch.tensor(0))
    model.register_buffer("brightest", torch.tensor(0.0))
    return model


def quantisation_aware():
    quantise = torch.ao.quantization
    model = nn.Sequential(quantise.QuantStub(), *small_cnn(), quantise.DeQuantStub()).train()
    model.qconfig = quantise.get_default_qat_qconfig("x86")
    model = quantise.prepare_qat(model)
    model(IMAGES / 2)
    return model


@pytest.mark.parametrize("make", [counting, quantisation_aware])
@pytest.mark.parametrize(
    "use",
    [
        lambda model: model(IMAGES),
        lambda model: engine.spoof(model, 10).logits,
        lambda model: engine.direct_fool(model, population=4, generations=2).logits,
        lambda model: engine.pgd(model, IMAGES, targets=1, steps=2).logits,
    ],
)
def test_a_module_that_changes_as_it_runs_comes_back_bit_for_bit(make, use):
    model = make()
    before, training = copy.deepcopy(model.state_dict()), model.training
    assert use(Classifier(model, SHAPE)).isfinite().all()
    torch.testing.assert_close(model.state_dict(), before, rtol=0, atol=0)
    assert model.training == training


def test_a_quantisation_aware_model_is_scored_with_the_ranges_that_it_has():
    model = quantisation_aware()
    result = engine.spoof(Classifier(model, SHAPE), 20, device="cpu")
    model.eval().apply(torch.ao.quantization.disable_observer)
    torch.testing.assert_close(result.logits, torch.cat([model(image[None]) for image in result.images]))


def test_a_refused_module_comes_back_too():
    model = counting().append(Apply(lambda z: z + torch.rand_like(z)))
    with pytest.raises(SpoofError, match="random"):
        Classifier(model, SHAPE)
    assert (model.seen, model.brightest) == (0, 0)

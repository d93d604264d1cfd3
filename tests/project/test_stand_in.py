"""Each kind of fault that the stand-in device is meant to catch, planted in the engine or in a few lines."""

import pytest
import torch
from networks import Apply, small_classifier, small_cnn

import engine
from engine.attacks.spoof import wave
from engine.evaluate import dense, runtimes
from engine.kernels import dispatch
from engine.models.onnx import OnnxModel

pytestmark = pytest.mark.usefixtures("stand_in_cards")
OPTIONS = {"targets": [1, 4], "backend": "eager", "precision": "fp32", "speculation": 1}


def climbs_as_the_cpu(model=None, device="cuda", **options):
    model, options = model or small_classifier(), OPTIONS | options
    return engine.spoof(model, 12, device=device, **options).images.equal(
        engine.spoof(model, 12, device="cpu", **options).images
    )


def test_without_a_fault_steps_replay_and_wait_for_nothing(stand_in_cards):
    assert climbs_as_the_cpu()
    assert (stand_in_cards.counts["captures"], stand_in_cards.counts["replays"]) == (1, 9)


def test_a_tensor_left_on_the_cpu():
    offset = torch.ones(1, 3, 1, 1)
    classifier = engine.Classifier(Apply(lambda x, model: model(x - offset), small_cnn()), (3, 12, 10))
    with pytest.raises(engine.SpoofError, match="on the same device"):
        climbs_as_the_cpu(classifier)


def test_a_host_tensor_given_to_a_kernel(monkeypatch):
    swap_ = dense.swap_
    monkeypatch.setattr(dense, "swap_", lambda images, index, value: swap_(images, index.cpu(), value))
    with pytest.raises(ValueError, match="cannot be accessed from Triton"):
        climbs_as_the_cpu()


def test_the_wrong_one_of_two_devices(monkeypatch):
    images = torch.zeros(2, 1, 4, 4, device="cuda:1")
    with pytest.raises(RuntimeError, match="on the same device"):
        images + torch.zeros(4, device="cuda")
    change = (torch.tensor([3, 5], device="cuda:1"), torch.ones(2, device="cuda:1"))
    engine.kernels.pixel.mutate_(images, *change)
    monkeypatch.setattr("engine.kernels.climb.swap.launch", lambda kernel, grid, *a, **k: kernel[grid](*a, **k))
    with pytest.raises(ValueError, match="from Triton on cuda:0"):
        engine.kernels.pixel.mutate_(images, *change)
    with pytest.raises(RuntimeError, match="left out of a graph"), torch.cuda.graph(torch.cuda.CUDAGraph()):
        images.add_(1)


@pytest.mark.parametrize(
    "read",
    [
        lambda x: x.sum().item(),
        lambda x: bool(x.any()),
        lambda x: x.tolist(),
        lambda x: x.cpu(),
        lambda x: x.nonzero(),
        lambda x: x[x > 0],
        lambda x: x[[0]],
        lambda x: x.new_tensor([1]),
        lambda x: torch.ones(2).to(x.device),
    ],
)
def test_a_wait_inside_a_step(read, stand_in_cards, monkeypatch):
    draw = wave.draw
    monkeypatch.setattr(wave, "draw", lambda streams, step, *rest: (read(step), draw(streams, step, *rest))[1])
    engine.spoof(small_classifier(), 6, device="cuda", **OPTIONS)
    assert stand_in_cards.counts["captures"] == 0
    step = torch.ones(2, device="cuda")
    with pytest.raises(RuntimeError, match="stream is capturing"), torch.cuda.graph(torch.cuda.CUDAGraph()):
        read(step)


def test_state_frozen_into_a_graph(monkeypatch):
    """The score to beat is given a new tensor, where the old one should have been updated."""
    judge = wave.Wave.judge

    def rebinding(self, *scored):
        self.climbs = self.climbs._replace(best=self.climbs.best.clone())
        return judge(self, *scored)

    monkeypatch.setattr(wave.Wave, "judge", rebinding)
    assert not climbs_as_the_cpu()


def test_a_number_frozen_into_a_graph():
    total, step, graph = torch.zeros(1, device="cuda"), torch.tensor(1.0), torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        total.add_(step)
    step += 10
    graph.replay()
    graph.replay()
    assert total.item() == 2


def test_memory_that_was_never_written(monkeypatch):
    monkeypatch.setattr("engine.kernels.climb.odds.launch", lambda *_, **__: None)
    assert engine.kernels.pixel.log_odds(torch.zeros(2, 3, device="cuda"), [0, 1]).isnan().all()


def test_a_device_tensor_given_to_numpy():
    with pytest.raises(TypeError, match="numpy"):
        dispatch.buffers(torch.zeros(2, device="cuda"))


def test_memory_runs_out_and_comes_back(stand_in_cards):
    stand_in_cards.memory = 1000
    kept = torch.zeros(200, device="cuda")
    with pytest.raises(torch.OutOfMemoryError):
        kept + 1
    del kept
    assert torch.ones(240, device="cuda").sum() == 240


def test_an_onnx_input_that_is_bound_once(monkeypatch):
    pytest.importorskip("onnxruntime")
    bind = OnnxModel.bind

    def bind_once(model, *tensors):
        run, model._stream = bind(model, *tensors), None
        return run

    monkeypatch.setattr(runtimes.OnnxModel, "bind", bind_once)
    with pytest.raises(engine.SpoofError, match="differ from the plain model's"):
        climbs_as_the_cpu(backend="onnx")

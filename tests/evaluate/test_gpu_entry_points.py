"""Every public entry point on a GPU, or on the stand-in for one, against the same call on the CPU."""

import copy
import gc
import itertools
import json
import subprocess
import sys

import pytest
import stand_in
import torch
from agreement import accepted_steps, assert_same_climbs
from digits import digits, first_sibling
from networks import SHAPE, small_classifier, small_cnn, with_head
from test_transformers import classifier_of
from torch import nn

import engine
from benches import small_models
from engine.kernels.pixel import log_odds

TARGETS = [4, 1]
TIES = {"fp32": None, "tf32": 5e-3, "fp16": 5e-3, "bf16": 5e-2, "fp8": 5e-2, "auto": 5e-3}


@pytest.fixture(scope="module")
def classifier():
    return small_classifier()


@pytest.fixture(autouse=True)
def short_slices(monkeypatch):
    monkeypatch.setattr("engine.attacks.spoof.state.SLICE", 6)


def climb(model, device, T=8, **options):
    return engine.spoof(model, T, device=device, **{"targets": TARGETS, "seed": 3, "speculation": 1} | options)


def assert_climbs_as_the_reference(model, device, T=8, **options):
    result = climb(model, device, T, **options)
    assert result.config["device"] == str(torch.zeros(1, device=device).device)
    assert result.accepted.sum() > 1
    reference = climb(model, "cpu", T, backend="reference", targets=options.get("targets", TARGETS))
    assert_same_climbs(result, reference, model, tie=TIES.get(options.get("precision", "auto")))
    assert all(tensor.is_cpu for tensor in (result.images, result.logits, result.pcr, *result.history))
    torch.testing.assert_close(result.logits, model(result.images), atol=1e-4, rtol=1e-4)
    return result


def needs_onnx_on_the_gpu():
    if "CUDAExecutionProvider" not in pytest.importorskip("onnxruntime").get_available_providers():
        pytest.skip("needs the onnx-gpu extra")


RESCORED = ("fp16+fp32", "tf32+fp32")
ROUTES = [
    ("reference", "fp32"),
    ("auto", "auto"),
    *itertools.product(["eager", "compile"], ["auto", "fp32", "tf32", "fp16", "bf16", *RESCORED]),
    *itertools.product(["delta"], ["auto", "fp32", "tf32", "fp16", "fp8", *RESCORED]),
    *itertools.product(["onnx"], ["fp32", "tf32", "fp16"]),
]


@pytest.mark.parametrize(("backend", "precision"), ROUTES)
def test_spoof_on_each_back_end_and_precision(backend, precision, any_gpu):
    if backend == "onnx":
        needs_onnx_on_the_gpu()
    if precision == "fp8" and torch.cuda.get_device_capability(any_gpu) < (8, 9):
        pytest.skip("this card has no fp8")
    layers = (nn.Conv2d(3, 64, 3, 3), nn.ReLU(), nn.Conv2d(64, 64, 1), nn.ReLU(), nn.AdaptiveAvgPool2d(1))
    classifier = engine.Classifier(with_head(SHAPE, *layers), SHAPE, 0.5, 0.25)
    result = assert_climbs_as_the_reference(classifier, any_gpu, 6, backend=backend, precision=precision)
    assert backend in ("auto", result.config["backend"])
    assert precision in ("auto", result.config["precision"])


@pytest.mark.parametrize("options", [{"precision": p} for p in ("fp32", "fp16", "tf32+fp32")])
def test_transformers(options, any_gpu):
    result = assert_climbs_as_the_reference(classifier_of("torchvision"), any_gpu, 5, backend="delta", **options)
    assert "transformer" in result.config["backend_reason"]


def test_screening(any_gpu):
    vit = classifier_of("torchvision")
    result = engine.spoof(vit, 128, targets=TARGETS, screen="groups", device=any_gpu)
    assert result.accepted.min() > 3
    assert (result.history.confidence.diff() > -1e-5).all()


def test_auto_times_the_paths_for_a_long_job(any_gpu):
    classifier = engine.Classifier(with_head(SHAPE, nn.Conv2d(3, 8, 3, 3), nn.ReLU()), SHAPE)
    result = climb(classifier, any_gpu, 10**8, callback=lambda metrics: metrics["queries"] > 8, callback_every=0)
    assert "queries/s when probed: eager fp32" in result.config["backend_reason"]
    assert "compile fp16" in result.config["backend_reason"]
    assert "cannot run" not in result.config["backend_reason"]


class Centred(nn.Module):
    """Its tensors are not all registered, so `Module.to` does not move them."""

    def __init__(self, device):
        super().__init__()
        self.model = small_cnn().to(device)
        self.mean = torch.tensor([0.4, 0.5, 0.6], device=device).view(3, 1, 1)
        self.scales = {"std": [torch.full((3, 1, 1), 0.25, device=device)]}

    def forward(self, images):
        return self.model((images - self.mean) / self.scales["std"][0])


@pytest.mark.parametrize("home", ["cpu", "cuda:0", "cuda:1"])
@pytest.mark.parametrize(("backend", "precision"), [("eager", "fp16"), ("delta", "fp32")])
def test_a_model_may_start_anywhere_and_stays_there(home, backend, precision, any_gpu):
    if home == "cuda:1" and torch.cuda.device_count() < 2:
        pytest.skip("needs a second GPU")
    model = Centred(home)
    before = copy.deepcopy(model.state_dict())
    classifier = engine.Classifier(model, (3, 12, 10))
    assert_climbs_as_the_reference(classifier, any_gpu, 4, backend=backend, precision=precision)
    assert model.mean.device == torch.device(home)
    assert all(tensor.equal(before[name]) for name, tensor in model.state_dict().items())


def test_a_callable_and_an_onnx_file(classifier, any_gpu, tmp_path):
    on_device = copy.deepcopy(classifier.model).to(any_gpu)
    preprocessing = (classifier.input_shape, classifier.mean, classifier.std)
    expected = climb(classifier, "cpu", backend="reference")
    opaque = engine.Classifier(lambda images: on_device(images.to(any_gpu)), *preprocessing)
    assert_same_climbs(climb(opaque, any_gpu), expected, classifier)
    needs_onnx_on_the_gpu()
    torch.onnx.export(classifier.model, (torch.zeros(1, 3, 12, 10),), tmp_path / "model.onnx", verbose=False)
    assert_same_climbs(climb(engine.Classifier(tmp_path / "model.onnx", *preprocessing), any_gpu), expected, classifier)


def test_a_callable_that_takes_only_device_tensors_runs_there(classifier, gpu):
    on_device = copy.deepcopy(classifier.model).to(gpu)
    opaque = engine.Classifier(
        lambda images: on_device(images), classifier.input_shape, classifier.mean, classifier.std
    )
    assert_same_climbs(climb(opaque, None), climb(classifier, "cpu", backend="reference"), classifier)


@pytest.mark.parametrize("backend", ["eager", "delta"])
def test_an_objective_with_a_schedule_is_called_at_every_step(backend, classifier, gpu, monkeypatch):
    monkeypatch.setattr("engine.attacks.spoof.state.SLICE", 64)
    replays, replay = [], torch.cuda.CUDAGraph.replay
    monkeypatch.setattr(torch.cuda.CUDAGraph, "replay", lambda graph: replays.append(replay(graph)))

    def run(device):
        seen = []

        def objective(logits, targets):
            seen.append(logits)
            return log_odds(logits, targets) + 0.3 * len(seen)  # each step forgives a small loss

        result = climb(classifier, device, 14, backend=backend, precision="fp32", objective=objective)
        return result.images, torch.stack(seen[1:]).cpu()

    torch.testing.assert_close(run(gpu), run("cpu"), atol=1e-4, rtol=0)
    assert len(replays) == 11


class Recorder:
    def __init__(self):
        self.calls = 0

    def record(self, module, inputs, output):
        self.calls += 1
        self.features = output


@pytest.mark.parametrize("backend", ["auto", "eager"])
def test_a_models_hooks_run_at_every_step(backend, gpu, monkeypatch):
    monkeypatch.setattr("engine.attacks.spoof.state.SLICE", 64)
    model, recorder = small_cnn(), Recorder()
    model[2].register_forward_hook(recorder.record)

    def objective(logits, targets):
        return log_odds(logits, targets) - 20 * recorder.features.mean((1, 2, 3))

    def run(device):
        recorder.calls = 0
        stop = {"callback": lambda metrics: metrics["queries"] >= 64, "callback_every": 0}
        result = climb(
            engine.Classifier(model, (3, 12, 10)), device, 10**7, backend=backend, objective=objective, **stop
        )
        assert recorder.calls >= 32
        assert (result.config["backend"], result.config["precision"]) == ("eager", "fp32")
        return result.images_at(32)

    assert run(gpu).equal(run("cpu"))


@pytest.mark.parametrize("fool", [engine.direct_fool, engine.cppn_fool])
def test_map_elites_and_resuming_it(fool, classifier, any_gpu, tmp_path):
    fool(classifier, 5, 2, precision="fp32", device=any_gpu, checkpoint=tmp_path)
    result = fool(classifier, 5, 4, precision="fp32", device=any_gpu, checkpoint=tmp_path)
    assert result.images.equal(fool(classifier, 5, 4, device="cpu").images)
    assert fool(classifier, 5, 2, precision="fp16", device=any_gpu).accepted.sum() > 0


def test_cppn_fool_with_the_cuda_renderer(classifier, any_gpu, cupy):
    result = engine.cppn_fool(classifier, 5, 4, precision="fp32", device=any_gpu)
    assert result.images.equal(engine.cppn_fool(classifier, 5, 4, device="cpu").images)
    assert engine.cppn_fool(classifier, 5, 2, precision="fp16", device=any_gpu).accepted.sum() > 0


@pytest.mark.parametrize(("first", "then"), [("gpu", "gpu"), ("gpu", "cpu"), ("cpu", "gpu")])
def test_resuming_spoof(first, then, classifier, any_gpu, tmp_path):
    places = {"gpu": any_gpu, "cpu": "cpu"}
    options = {"backend": "delta", "precision": "fp32", "checkpoint": tmp_path / "checkpoint"}
    climb(classifier, places[first], 6, **options)
    result = assert_climbs_as_the_reference(classifier, places[then], 9, **options)
    result.save(tmp_path / "result")
    assert engine.Result.load(tmp_path / "result").images.equal(result.images)


def test_ask_and_tell(classifier, any_gpu, tmp_path):
    search = engine.SpoofSearch(classifier.input_shape, TARGETS, seed=3, device=any_gpu)
    for step in range(9):
        images = search.ask()
        assert images.is_cuda
        search.tell(classifier(images) if step % 2 else classifier(images.cpu()).numpy())
        if step == 4:
            search.save(tmp_path / "search")
            search = engine.SpoofSearch.load(tmp_path / "search", any_gpu)
    assert search.result().images.equal(climb(classifier, "cpu", backend="reference").images)


@pytest.mark.parametrize(
    "route", [{}, {"backend": "eager", "precision": "fp32"}, {"backend": "compile", "precision": "bf16"}]
)
@pytest.mark.parametrize(
    ("attack", "options"),
    [(engine.pgd, {"steps": 4, "epsilon": 0.2, "random_start": True}), (engine.cw, {"steps": 4, "searches": 2})],
)
def test_gradient_attacks(attack, options, route, lenet, any_gpu):
    images, labels = (part[:4] for part in digits(1))
    found = attack(lenet, images.to(any_gpu), labels=labels.to(any_gpu), device=any_gpu, **options, **route)
    expected = attack(lenet, images, labels=labels, device="cpu", **options)
    assert (found.images - expected.images).abs().mean() < (0.03 if "bf16" in route.values() else 1e-3)
    torch.testing.assert_close(found.logits, lenet(found.images), atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize("each", [5, 101])  # with few images, only the fooling class is trained
def test_retraining(each, lenet, any_gpu):
    fooling = engine.spoof(lenet, 100, targets=list(range(10)) * 2, backend="delta", device="cpu")
    ours, expected = (engine.retrain(lenet, fooling, digits(each), epochs=2, device=d) for d in (any_gpu, "cpu"))
    assert ours.retraining["trained"] == expected.retraining["trained"]
    assert ours(fooling.images).argmax(1).equal(expected(fooling.images).argmax(1))
    assert climb(ours, any_gpu, 2, backend="delta", precision="fp32").config["backend"] == "delta"


def test_transfer(lenet, any_gpu):
    models = [lenet, engine.Classifier(first_sibling().to("cuda:0"), (1, 28, 28))]
    options = {"pgd": {"epsilon": 0.3, "steps": 8}, "cw": {"steps": 3, "searches": 1}}
    ours, expected = (engine.transfer(digits(1), models, **options, device=d).records for d in (any_gpu, "cpu"))
    assert ours["kept"].equal(expected["kept"])
    assert len(expected["events"]) > 2
    assert abs(len(ours["events"]) - len(expected["events"])) <= 2


def test_bench(gpu, tmp_path):
    rows = ["loop", "auto"]
    command = [
        sys.executable,
        "-m",
        "engine",
        "bench",
        f"{small_models.__file__}:cnn",
        "--rows",
        ",".join(rows),
        "--targets",
        "2",
    ]
    command += ["--device", f"cuda:{torch.cuda.device_count() - 1}", "--seconds", "0.05", "--batch-size", "2"]
    real = torch.cuda.get_device_name() != "stand-in"
    subprocess.run(
        [*command, "--json", tmp_path / "out.json"], env=None if real else stand_in.environment(), check=True
    )
    report = json.loads((tmp_path / "out.json").read_text())
    assert report["hardware"] == torch.cuda.get_device_name()
    assert [row["row"] for row in report["rows"] if row.get("peak_bytes")] == rows, report


@pytest.mark.hub
@pytest.mark.slow
def test_the_main_job_from_the_command(pretrained, tmp_path):
    """In a process of its own, so that this one opens the result with no stand-in."""
    pytest.importorskip("triton")
    name, real = "timm/resnet50.tv_in1k", torch.cuda.is_available()
    classifier, counts = pretrained(name), tmp_path / "counts.json"
    command = [sys.executable, "-m", "engine", "run", name, "--device", "cuda", "--targets", "84,640", "-T", "6"]
    command += ["--backend", "delta", "--precision", "fp16", "--speculation", "1", "--out", tmp_path / "run"]
    subprocess.run(command, env=None if real else stand_in.environment() | {"STAND_IN_COUNTS": counts}, check=True)
    result = engine.Result.load(tmp_path / "run")
    assert (result.config["device"], result.config["backend_reason"]) == ("cuda:0", "Triton kernels; asked for")
    assert 0 < result.accepted.sum() < 12
    reference = engine.spoof(classifier, 6, targets=[84, 640], backend="reference", device="cpu")
    assert accepted_steps(result) == accepted_steps(reference)
    assert torch.equal(result.images, reference.images)
    assert real or json.loads(counts.read_text())["replays"] == 3


def crowded_classifier():
    """Its maps take far more memory than its weights."""
    layers = (nn.Conv2d(3, 32, 1), nn.ReLU(), nn.Conv2d(32, 32, 1), nn.ReLU(), nn.AdaptiveAvgPool2d(1))
    return engine.Classifier(with_head((3, 32, 32), *layers), (3, 32, 32))


@pytest.mark.parametrize("backend", ["eager", "delta"])
def test_memory_that_another_program_takes_in_mid_run(backend, stand_in_cards, caplog):
    classifier, taken = crowded_classifier(), []
    stand_in_cards.memory = 4 * 10**7

    def take_memory(metrics):
        if metrics["queries"] and "Out of memory" not in caplog.text:
            spare = torch.cuda.mem_get_info("cuda")[0] - 100_000
            taken.append(torch.zeros(max(spare, 0), dtype=torch.uint8, device="cuda"))

    options = {"backend": backend, "precision": "fp32", "targets": [0, 1, 2, 3, 4] * 5}
    result = assert_climbs_as_the_reference(classifier, "cuda", 8, callback=take_memory, callback_every=0, **options)
    assert "Out of memory" in caplog.text
    assert result.config["wave_size"] < 25


def test_every_attack_shrinks_to_fit(stand_in_cards, caplog):
    classifier, images = crowded_classifier(), torch.rand(32, 3, 32, 32)
    stand_in_cards.memory = 6 * 10**6
    calls = [
        lambda **options: engine.direct_fool(classifier, 32, 2, precision="fp32", **options),
        lambda **options: engine.pgd(classifier, images, labels=[0] * 32, steps=2, **options),
        lambda **options: climb(classifier, T=2, targets=[1] * 32, precision="fp32", **options),
    ]
    for call in calls:
        caplog.clear()
        assert (call(device="cuda", batch_size=32).images - call(device="cpu").images).abs().mean() < 1e-4
        assert "Out of memory" in caplog.text


def test_a_card_with_no_room_at_all_gets_a_clear_error(stand_in_cards):
    stand_in_cards.memory = 100_000
    for backend in ("auto", "delta"):
        with pytest.raises(engine.SpoofError, match=r"too little free memory|does not fit in the memory"):
            climb(crowded_classifier(), "cuda", backend=backend)


def test_a_finished_run_leaves_nothing_on_the_card(stand_in_cards):
    """But for a copy of the weights, which `torch.export` holds in a cycle."""
    classifier = crowded_classifier()
    gc.disable()  # memory that waits for the collector would be missing from the next run's budget
    try:
        climb(classifier, "cuda", 5, backend="delta", precision="fp16", targets=[1] * 8)
        left = stand_in_cards.allocated[0]
    finally:
        gc.enable()
    assert left < 50_000  # one target's bases take 260,000

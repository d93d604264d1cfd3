import functools
import itertools
import multiprocessing
import random
import resource
import signal
import threading

import long_run
import pytest
import torch
from long_run import ATTACKS
from networks import Apply, small_classifier, small_cnn

import engine
from engine import Checkpoint, SpoofError
from engine.cli import main
from engine.evaluate.runtimes import EagerRuntime

every_attack = pytest.mark.parametrize("attack", ATTACKS)


@pytest.fixture(scope="module")
def classifier():
    return small_classifier()


@pytest.fixture(autouse=True)
def short_slices(monkeypatch):
    monkeypatch.setattr("engine.attacks.spoof.state.SLICE", long_run.SLICE)


def run(attack, model, *size, **options):
    return ATTACKS[attack](model, *size, device="cpu", **options)


def at_look(count, action):
    looks = itertools.count(1)
    return {"callback": lambda _: action() if next(looks) == count else None, "callback_every": 0}


def assert_same_run(result, expected):
    for name in ("images", "accepted", "queries", "first_success", "pcr"):
        assert torch.equal(getattr(result, name), getattr(expected, name)), name
    torch.testing.assert_close(result.history, expected.history, atol=1e-5, rtol=0)


def exit_code_of_doomed(*arguments):
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload(["torch._dynamo", "engine.attacks.spoof.attack"])
    process = context.Process(target=long_run.doomed, args=arguments)
    process.start()
    process.join(120)
    return process.exitcode


@every_attack
def test_killed_at_random_moments_and_in_the_middle_of_writes(attack, classifier, tmp_path):
    moments = random.Random(attack)
    for how in ("SIGKILL", "write") * 2:
        assert exit_code_of_doomed(attack, tmp_path, how, moments.randint(4, 9)) == -signal.SIGKILL
    seen = []
    resumed = run(attack, classifier, checkpoint=tmp_path, callback=seen.append, callback_every=0)
    assert 0 < seen[0]["queries"] < resumed.queries.sum()
    assert_same_run(resumed, run(attack, classifier))


@pytest.mark.parametrize(("how", "code"), [("SIGTERM", -signal.SIGTERM), ("SIGINT", 1)])
@pytest.mark.parametrize("attack", ["eager", "cppn"])
def test_a_signal_writes_a_checkpoint_and_then_has_its_effect(attack, how, code, classifier, tmp_path):
    assert exit_code_of_doomed(attack, tmp_path, how, 14) in (code, -signal.SIGINT if code == 1 else code)
    seen = []
    resumed = run(attack, classifier, checkpoint=tmp_path, callback=seen.append, callback_every=0)
    assert seen[0]["queries"] >= 27
    assert_same_run(resumed, run(attack, classifier))


@every_attack
def test_ctrl_c_without_a_checkpoint_hands_over_the_work(attack, classifier, request):
    if threading.current_thread() is not threading.main_thread():
        pytest.skip("signals reach only the main thread")
    handler = signal.default_int_handler  # a shell's background jobs ignore the signal
    request.addfinalizer(functools.partial(signal.signal, signal.SIGINT, signal.signal(signal.SIGINT, handler)))
    result = run(attack, classifier, **at_look(14, lambda: signal.raise_signal(signal.SIGINT)))
    assert signal.getsignal(signal.SIGINT) is handler
    assert result.config["stopped"] == "signal"
    assert "Stopped early" in result.summary()
    assert 0 < result.queries.sum() < run(attack, classifier).queries.sum()
    torch.testing.assert_close(result.logits, classifier(result.images))


@every_attack
def test_a_finished_run_is_extended(attack, classifier, tmp_path):
    run(attack, classifier, 110, checkpoint=tmp_path)
    assert_same_run(run(attack, classifier, 200, checkpoint=tmp_path), run(attack, classifier, 200))
    with pytest.raises(SpoofError, match="past this run's"):
        run(attack, classifier, 110, checkpoint=tmp_path)


@every_attack
def test_a_callback_gets_flat_metrics_and_can_stop_the_run(attack, classifier, tmp_path):
    seen = []

    def callback(metrics):
        seen.append(metrics)
        return len(seen) >= 14 or len(seen)  # a number, as `file.write` returns, must not stop it

    stopped = run(attack, classifier, callback=callback, callback_every=0, checkpoint=tmp_path)
    assert (len(seen), stopped.config["stopped"]) == (15, "callback")
    assert all(type(value) in (int, float) for metrics in seen for value in metrics.values())
    assert seen[-1]["median_confidence"] == pytest.approx(stopped.confidence.quantile(0.5).item(), abs=1e-4)
    assert_same_run(run(attack, classifier, checkpoint=tmp_path), run(attack, classifier))


@every_attack
def test_an_error_in_the_callback_loses_no_work(attack, classifier, tmp_path):
    with pytest.raises(ZeroDivisionError) as caught:
        run(attack, classifier, checkpoint=tmp_path, **at_look(14, lambda: 1 / 0))
    partial = caught.value.result
    assert partial.accepted.sum() > 0
    torch.testing.assert_close(partial.logits, classifier(partial.images))
    assert_same_run(run(attack, classifier, checkpoint=tmp_path), run(attack, classifier))


def test_a_failing_service_is_never_asked_the_same_proposal_twice(classifier, tmp_path):
    first_checks, last_checks = 21, 17  # in calls
    budget = [first_checks + 2 + 46]

    def service(images):
        budget[0] -= 1
        if budget[0] < 0:
            raise ConnectionError
        return classifier(images)

    options = {"targets": [0, 1], "checkpoint": tmp_path, "device": "cpu"}
    with pytest.raises(ConnectionError) as caught:
        engine.spoof(engine.Classifier(service, classifier.input_shape), 60, **options)
    partial = caught.value.result
    assert partial.queries.tolist() == [46, 46]  # less the checks, and the start of two slices
    assert partial.confidence.isnan().all()
    assert (partial.history.confidence[:, -1] > partial.history.confidence[:, 0]).all()
    budget[0] = first_checks + 1 + 14 + 2 + last_checks  # with the start of a slice, and two final images
    resumed = engine.spoof(engine.Classifier(service, classifier.input_shape), 60, **options)
    assert_same_run(resumed, engine.spoof(classifier, 60, targets=[0, 1], device="cpu"))
    assert budget == [0]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"seed": 1}, "seed was 0, now 1"),
        ({"targets": [1]}, "targets was"),
        ({"init": torch.ones(3, 12, 10)}, "start images"),
        ({"levels": 4}, "levels was 256"),
        ({"objective": lambda logits, targets: -logits[:, 0]}, "objective's value"),
        (
            {"model": lambda: engine.Classifier(small_cnn()[:], (3, 12, 10), [0.4, 0.5, 0.6], [0.2, 0.25, 0.3])},
            "weights_sha256",
        ),
        ({"model": lambda: engine.Classifier(small_classifier().model, (3, 12, 10))}, "mean was"),
    ],
)
def test_a_checkpoint_from_other_settings_or_weights_is_refused(options, message, classifier, tmp_path):
    usual = {
        "model": classifier,
        "init": torch.zeros(3, 12, 10),
        "objective": lambda logits, targets: logits[:, 0],
    }
    run("eager", size=5, checkpoint=tmp_path, **usual)
    torch.manual_seed(5)
    with pytest.raises(SpoofError, match=message):
        run(
            "eager",
            size=5,
            checkpoint=tmp_path,
            **usual | options | ({"model": options["model"]()} if "model" in options else {}),
        )


def test_overwrite_resumes_a_search_whose_result_was_never_saved(tmp_path, capsys, lenet):
    arguments = ["run", "lenet", "-T", "9", "--device", "cpu", "--out", str(tmp_path), "--overwrite"]
    engine.spoof(lenet, 9, checkpoint=tmp_path, device="cpu")
    for resumes in (True, False):
        assert main(arguments) == 0
        assert ("Resuming" in capsys.readouterr().err) == resumes


def test_models_with_the_same_weights_are_told_apart_by_their_output(classifier, tmp_path):
    engine.spoof(engine.Classifier(Apply(lambda x, cnn: cnn(x), classifier.model), (3, 12, 10)), 5, checkpoint=tmp_path)
    with pytest.raises(SpoofError, match="the model's output was"):
        engine.spoof(
            engine.Classifier(Apply(lambda x, cnn: 2 * cnn(x), classifier.model), (3, 12, 10)), 5, checkpoint=tmp_path
        )


def test_a_full_disk_is_a_clear_error_and_keeps_the_earlier_checkpoint(classifier, tmp_path):
    run("direct", classifier, 100, checkpoint=tmp_path)
    earlier, limits = (
        (tmp_path / "checkpoint.safetensors").read_bytes(),
        resource.getrlimit(resource.RLIMIT_FSIZE),
    )
    resource.setrlimit(resource.RLIMIT_FSIZE, (1000, limits[1]))
    try:
        with pytest.raises(SpoofError, match=r"cannot write .*checkpoint") as caught:
            run("direct", classifier, 200, checkpoint=tmp_path)
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert {path.name for path in tmp_path.iterdir()} <= {".lock", "checkpoint.safetensors"}
    assert (tmp_path / "checkpoint.safetensors").read_bytes() == earlier
    assert_same_run(caught.value.result, run("direct", classifier, 200))


def test_a_truncated_checkpoint_is_refused_and_left_alone(classifier, tmp_path):
    run("eager", classifier, 50, checkpoint=tmp_path)
    path = tmp_path / "checkpoint.safetensors"
    path.write_bytes(cut := path.read_bytes()[:-40])
    with pytest.raises(SpoofError, match="damaged"):
        run("eager", classifier, checkpoint=tmp_path)
    assert path.read_bytes() == cut


def test_two_runs_cannot_share_a_folder(classifier, tmp_path, capsys):
    with Checkpoint(tmp_path):
        with pytest.raises(SpoofError, match="another run is using"):
            run("eager", classifier, checkpoint=tmp_path)
        assert main(["run", "lenet", "--out", str(tmp_path), "--overwrite"]) == 2
    assert "another run is using" in capsys.readouterr().err


def test_the_same_command_resumes_then_does_nothing_and_a_larger_budget_extends(tmp_path, capsys, lenet):
    arguments = ["run", "lenet", "--device", "cpu", "--out", str(tmp_path), "-T"]
    engine.spoof(lenet, 200, checkpoint=tmp_path, device="cpu", **at_look(9, lambda: True))
    assert main([*arguments, "200"]) == 0
    assert "Resuming" in capsys.readouterr().err
    saved = (tmp_path / "result.safetensors").read_bytes()
    assert main([*arguments, "200"]) == 0
    assert (tmp_path / "result.safetensors").read_bytes() == saved
    assert main([*arguments, "260"]) == 0
    assert torch.equal(engine.Result.load(tmp_path).images, engine.spoof(lenet, 260, device="cpu").images)


@pytest.mark.parametrize("backend", ["reference", "eager", "delta"])
def test_stop_at_retires_each_target_at_its_own_step(backend, classifier):
    result = engine.spoof(classifier, 5000, stop_at=0.99, backend=backend, speculation=1, device="cpu")
    assert result.confidence.min() >= 0.99
    assert len(result.queries.unique()) == 6
    for row, steps in enumerate(result.queries.tolist()):
        assert steps == 0 or classifier(result.images_at(steps - 1)).softmax(1)[row, row] < 0.99


@pytest.mark.parametrize("attack", ["spoof", "direct_fool"])
def test_running_out_of_memory_shrinks_the_batch_and_goes_on(attack, caplog):
    model, calls = small_cnn(), itertools.count()

    def cramped(images, model):
        if next(calls) > 12 and len(images) > 2:
            raise torch.OutOfMemoryError
        return model(images)

    sizes = (100,) if attack == "spoof" else (12, 20)
    fool = getattr(engine, attack)
    result = fool(engine.Classifier(Apply(cramped, model), (3, 12, 10)), *sizes, backend="eager", device="cpu")
    assert result.config["batch_size"] <= 2
    assert "Out of memory" in caplog.text
    assert_same_run(result, fool(engine.Classifier(model, (3, 12, 10)), *sizes, device="cpu"))


def test_an_evaluator_that_does_not_fit_is_built_again_with_half_its_batch(classifier, monkeypatch):
    build, tried = EagerRuntime.__init__, []

    def cramped(runtime, job, precision, capacity):
        tried.append(capacity)
        if capacity > 3:
            raise torch.OutOfMemoryError
        build(runtime, job, precision, capacity)

    monkeypatch.setattr(EagerRuntime, "__init__", cramped)
    engine.direct_fool(classifier, 8, 2, backend="eager", device="cpu")
    assert tried == [8, 4, 2]

"""What the runner gives PGD, CW and the transfer study."""

import itertools
import os
import signal

import pytest
import torch
from digits import digits, first_sibling
from launching import finish_under_torchrun
from networks import Apply
from safetensors.torch import load_file, save_file

import engine
from engine import SpoofError

IMAGES, LABELS = digits(1)
ATTACKS = {
    "pgd": lambda model, images=IMAGES, **options: engine.pgd(
        model, images, **{"labels": LABELS, "steps": 6, "random_start": True, "batch_size": 3} | options
    ),
    "cw": lambda model, images=IMAGES, **options: engine.cw(
        model, images, **{"labels": LABELS, "steps": 6, "searches": 1, "learning_rate": 0.5, "batch_size": 3} | options
    ),
}
every_attack = pytest.mark.parametrize("attack", ATTACKS.values(), ids=ATTACKS)


def after(iterations, action=lambda: True):
    return {"callback": lambda metrics: metrics["iterations"] >= iterations and action(), "callback_every": 0}


def assert_same_rows(found, whole):
    for name in ("images", "classes", "clean_predicted", "logits", "l2", "linf"):
        assert getattr(found, name).equal(getattr(whole, name)[: len(found)]), name


@every_attack
@pytest.mark.parametrize(("iterations", "finished"), [(1, 0), (40, 6)])
def test_a_stopped_attack_holds_only_its_finished_images_and_resumes(attack, iterations, finished, lenet, tmp_path):
    whole, seen = attack(lenet), []
    part = attack(lenet, checkpoint=tmp_path, **after(iterations))
    assert (len(part), part.config["stopped"]) == (finished, "callback")
    assert "Stopped early" in part.summary()
    assert_same_rows(part, whole)
    resumed = attack(lenet, checkpoint=tmp_path, callback=seen.append, callback_every=0)
    assert seen[0]["iterations"] == 6 * finished + 3
    assert (seen[-1]["iterations"], seen[-1]["iterations_left"]) == (60, 0)
    assert (len(resumed), resumed.config["stopped"]) == (10, None)
    assert resumed.config["iterations"] == whole.config["iterations"]
    assert_same_rows(resumed, whole)


def test_a_stop_in_the_last_iteration_is_no_finished_run(lenet):
    found = ATTACKS["pgd"](lenet, **after(60))
    assert (len(found), found.config["stopped"]) == (9, "callback")


@pytest.mark.parametrize(
    ("change", "message"),
    [({"images": IMAGES.flip(0)}, "images' hash"), ({"labels": 3}, "classes to reach"), ({"steps": 7}, "steps was 6")],
)
def test_a_checkpoint_of_other_work_is_refused(change, message, lenet, tmp_path):
    ATTACKS["pgd"](lenet, checkpoint=tmp_path)
    with pytest.raises(SpoofError, match=message):
        ATTACKS["pgd"](lenet, checkpoint=tmp_path, **change)


def test_ctrl_c_and_errors_keep_the_finished_images(lenet, tmp_path, request):
    handler = signal.signal(signal.SIGINT, signal.default_int_handler)  # a background job starts with it ignored
    request.addfinalizer(lambda: signal.signal(signal.SIGINT, handler))
    pgd, presses = ATTACKS["pgd"], itertools.count()
    ctrl_c = after(20, lambda: next(presses) or os.kill(os.getpid(), signal.SIGINT))
    found = pgd(lenet, **ctrl_c)
    assert (len(found), found.config["stopped"]) == (3, "signal")
    with pytest.raises(ZeroDivisionError) as caught:
        pgd(lenet, checkpoint=tmp_path, **after(40, lambda: 1 / 0))
    assert len(caught.value.result) == 6
    assert_same_rows(caught.value.result, pgd(lenet))
    assert len(pgd(lenet, checkpoint=tmp_path, **after(0))) == 6


def cramped(model, calm_calls):
    calls = itertools.count()

    def forward(images, model):
        if images.requires_grad and next(calls) >= calm_calls and len(images) > 1:
            raise torch.OutOfMemoryError
        return model(images)

    classifier = engine.Classifier(Apply(forward, model), (1, 28, 28))
    calls = itertools.count()
    return classifier


@every_attack
def test_running_out_of_memory_halves_the_batch(attack, lenet):
    found = attack(cramped(lenet.model, 12), device="cpu")
    assert (len(found), found.config["batch_size"]) == (10, 1)
    assert found.images[3:].equal(attack(lenet, batch_size=1, device="cpu").images[3:])


def test_a_study_that_runs_out_of_memory_finds_the_same(lenet):
    options = {"attacks": "pgd", "pgd": {"epsilon": 0.3, "steps": 12}, "sources": [0], "device": "cpu"}
    sibling = engine.Classifier(first_sibling(), (1, 28, 28))
    study = engine.transfer(digits(1), [cramped(lenet.model, 8), sibling], batch_size=3, **options)
    alone = engine.transfer(digits(1), [lenet, sibling], batch_size=1, **options)
    assert len(alone.records["events"]) > 3
    torch.testing.assert_close(study.records, alone.records, rtol=0, atol=0)


WORKER = """
import sys, torch, engine
from safetensors.torch import load_file, save_file
torch.distributed.init_process_group("gloo")
given = load_file(sys.argv[1] + "/given")
options = dict(labels=given["labels"], steps=6, random_start=True, batch_size=1, device="cpu", distributed=True)
options["checkpoint"] = sys.argv[1]
part = engine.pgd("lenet", given["images"], callback=lambda m: m["iterations"] > 26, callback_every=0, **options)
whole = engine.pgd("lenet", given["images"], **options)
save_file({"part": part.images, "whole": whole.images}, f"{sys.argv[1]}/{torch.distributed.get_rank()}")
torch.distributed.barrier()
torch.distributed.destroy_process_group()
"""


def test_workers_share_out_the_images_and_stop_together(lenet, tmp_path):
    save_file({"images": IMAGES.contiguous(), "labels": LABELS.contiguous()}, tmp_path / "given")
    (tmp_path / "worker.py").write_text(WORKER)
    finish_under_torchrun(2, tmp_path, program=[tmp_path / "worker.py"])
    alone = ATTACKS["pgd"](lenet, batch_size=1, device="cpu")
    for rank in "01":
        found = load_file(tmp_path / rank)
        assert found["whole"].equal(alone.images)
        assert found["part"].equal(alone.images[:4])


@pytest.mark.parametrize(
    "call",
    [
        lambda model: engine.spoof(model, 1, stepsize=1),
        lambda model: engine.direct_fool(model, 2, 1, stepsize=1),
        lambda model: engine.pgd(model, IMAGES, targets=1, stepsize=1),
        lambda model: engine.transfer(IMAGES, [model, model], stepsize=1),
        lambda model: engine.retrain(model, "spoof", (IMAGES, LABELS), stepsize=1),
    ],
)
def test_a_misspelt_option_is_named(call, lenet):
    with pytest.raises(SpoofError, match="has no option stepsize"):
        call(lenet)


def test_the_config_has_the_batch_that_was_taken(lenet):
    assert engine.pgd(lenet, IMAGES[:4], targets=1, steps=1).config["batch_size"] == 4

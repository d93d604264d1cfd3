import signal
import time

import psutil
import pytest
import torch
from agreement import assert_same_climbs
from launching import finish_under_torchrun, torchrun

import engine
from engine.store import read_store


def running_into(folder):
    return "run", "lenet", "--device", "cpu", "--out", folder


def finish(workers, folder, *options):
    output = finish_under_torchrun(workers, *running_into(folder), *options)
    assert output.count("Fooling-ASR") == 1
    result = engine.Result.load(folder)
    assert result.config["workers"] == workers
    return result


def test_two_workers_give_the_one_worker_climbs(lenet, tmp_path):
    result = finish(2, tmp_path, "-T", "1100", "--targets", "0-4", "--backend", "eager")
    assert_same_climbs(result, engine.spoof(lenet, 1100, targets=range(5), backend="eager", device="cpu"), lenet)


@pytest.mark.parametrize("attack", ["direct", "cppn"])
def test_two_workers_give_the_one_worker_elites(attack, lenet, tmp_path):
    result = finish(2, tmp_path, "--attack", attack, "--population", "21", "--generations", "12", "--batch-size", "1")
    alone = getattr(engine, f"{attack}_fool")(lenet, 21, 12, batch_size=1, device="cpu")
    assert torch.equal(result.images, alone.images)
    assert torch.equal(result.accepted, alone.accepted)


def test_a_killed_worker_ends_the_job_which_resumes_exactly_with_more_workers(lenet, tmp_path):
    options, checkpoint = (
        ("--backend", "delta", "--checkpoint-every", "0.2", "-T"),
        tmp_path / "checkpoint.safetensors",
    )

    def reached():
        return read_store(checkpoint, "checkpoint")[0]["steps"] if checkpoint.exists() else torch.zeros(1)

    with torchrun(2, *running_into(tmp_path), *options, "100000000") as job:
        while reached().min() == 0:
            assert job.poll() is None, job.stdout.read()
            time.sleep(0.2)
        (second,) = (child for child in psutil.Process(job.pid).children() if child.environ().get("RANK") == "1")
        second.send_signal(signal.SIGKILL)
        job.communicate(timeout=60)
    assert job.returncode != 0
    steps = int(reached().max()) + 1500
    result, alone = (
        finish(3, tmp_path, *options, str(steps)),
        engine.spoof(lenet, steps, backend="delta", device="cpu"),
    )
    assert torch.equal(result.images, alone.images)
    torch.testing.assert_close(result.history, alone.history)

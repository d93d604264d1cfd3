import collections
import logging
import multiprocessing
import os
import random
import re

import pytest
import torch
from networks import small_cnn

import engine
from engine import SpoofError
from engine.cli import main
from engine.models.probe import probe_images

SHAPE = (3, 12, 10)
ATTACKS = {
    "spoof": lambda model, **options: engine.spoof(model, 40, **options),
    "trades": lambda model, **options: engine.spoof(model, 40, max_pixels=3, **options),
    "direct": lambda model, **options: engine.direct_fool(model, 12, 15, **options),
}


class Service:
    def __init__(self, fails=lambda: False, seed=0, answer=lambda logits: logits.numpy()):
        torch.manual_seed(seed)
        self.model, self.fails, self.answer = small_cnn(), fails, answer
        self.sizes, self.answered = [], collections.Counter()

    def __call__(self, images):
        self.sizes.append(len(images))
        if self.fails():
            raise ConnectionError
        self.answered.update(image.numpy().tobytes() for image in images)
        return self.answer(torch.cat([self.model(image[None]) for image in images]))

    def classifier(self, **options):
        return engine.Classifier(self, SHAPE, **options)


def until_it_ends(attack, service, **options):
    for _ in range(300):
        try:
            return ATTACKS[attack](service.classifier(), **options)
        except (ConnectionError, SpoofError) as error:
            if "ConnectionError" not in repr(error):
                raise
    pytest.fail("it never ended")


@pytest.mark.parametrize("attack", ATTACKS)
@pytest.mark.parametrize("cap", [130, 200])
def test_a_service_never_sees_more_than_the_cap(attack, cap, tmp_path):
    chance = random.Random(cap)
    service = Service(lambda: chance.random() < 0.1)
    for _ in range(3):  # a finished run is repeated too
        result = until_it_ends(attack, service, max_queries=cap, checkpoint=tmp_path, batch_size=2)
        assert cap - 15 <= sum(service.sizes) == result.config["queries_paid"] <= cap
    assert max(service.sizes) == 2
    assert result.config["stopped"] == "max_queries"
    assert result.queries.max() - result.queries.min() <= 2
    torch.testing.assert_close(result.logits, service.model(result.images))


@pytest.mark.parametrize("attack", ATTACKS)
def test_no_score_is_paid_for_twice_and_the_images_are_an_unbroken_runs(attack, tmp_path):
    chance = random.Random(0)
    steady, failing = Service(), Service(lambda: chance.random() < 0.05)
    options = {"max_queries": 10_000, "batch_size": 4}
    expected = ATTACKS[attack](steady.classifier(), **options)
    assert expected.images.equal(ATTACKS[attack](Service().classifier()).images)
    assert until_it_ends(attack, failing, checkpoint=tmp_path, **options).images.equal(expected.images)
    assert len(failing.sizes) > len(steady.sizes)
    assert set(failing.answered - steady.answered) <= {image.numpy().tobytes() for image in probe_images(SHAPE)}


def killed_in_call(number, folder):
    service = Service(lambda: len(service.sizes) == number and os._exit(9))
    engine.spoof(service.classifier(), 40, max_queries=400, checkpoint=folder)


def test_a_killed_process_loses_no_count_and_no_score(tmp_path):
    process = multiprocessing.get_context("spawn").Process(target=killed_in_call, args=(60, tmp_path))
    process.start()
    process.join()
    assert process.exitcode == 9
    whole, rest = Service(), Service()
    expected = engine.spoof(whole.classifier(), 40, max_queries=400)
    resumed = engine.spoof(rest.classifier(), 40, max_queries=400, checkpoint=tmp_path)
    assert resumed.images.equal(expected.images)
    assert rest.sizes == [1, *whole.sizes[59:]]
    assert resumed.config["queries_paid"] == sum(whole.sizes[:60]) + sum(rest.sizes)


def test_a_larger_cap_or_none_goes_on_and_counts(tmp_path):
    service = Service()
    for cap in (100, 180, None):
        result = engine.spoof(service.classifier(), 40, max_queries=cap, checkpoint=tmp_path)
        assert sum(service.sizes) == result.config["queries_paid"] <= (cap or 500)
    assert result.config["stopped"] is None
    assert result.images.equal(engine.spoof(Service().classifier(), 40).images)


def test_what_resting_targets_save_goes_to_the_others():
    free = engine.spoof(Service().classifier(), 300, stop_at=0.3)
    assert free.queries.min() < free.queries.max()
    capped = engine.spoof(Service().classifier(), 300, stop_at=0.3, max_queries=int(free.queries.sum()) + 60)
    assert capped.images.equal(free.images)


def test_another_service_does_not_get_the_paid_scores(tmp_path):
    engine.spoof(Service().classifier(), 10, max_queries=500, checkpoint=tmp_path)
    other = Service(seed=1)
    with pytest.raises(SpoofError, match="other scores"):
        engine.spoof(other.classifier(), 10, max_queries=500, checkpoint=tmp_path)
    result = engine.spoof(other.classifier(), 10, max_queries=500, checkpoint=engine.Checkpoint(tmp_path, replace=True))
    assert result.images.equal(engine.spoof(other.classifier(), 10).images)


def test_a_cap_can_be_added_to_a_run_and_a_refused_one_locks_nothing(tmp_path):
    service = Service()
    engine.spoof(service.classifier(), 20, checkpoint=tmp_path / "callable")
    service.sizes.clear()
    result = engine.spoof(service.classifier(), 40, checkpoint=tmp_path / "callable", max_queries=100)
    assert sum(service.sizes) <= 100
    assert 20 < result.queries.min() < 40
    module = engine.Classifier(service.model, SHAPE)
    engine.spoof(module, 20, checkpoint=tmp_path)
    with pytest.raises(SpoofError, match="another run"):
        engine.spoof(module, 40, checkpoint=tmp_path, max_queries=900)
    assert engine.spoof(module, 40, checkpoint=tmp_path).queries.min() == 40


def test_a_set_of_seeds_notices_another_service_after_one_share_is_spent(tmp_path):
    service = Service(lambda: sum(service.sizes) > 260)
    options = {"T": 100, "max_queries": 600, "out": tmp_path}
    with pytest.raises(ConnectionError):
        engine.run_seeds(service.classifier(), 3, **options)
    with pytest.raises(SpoofError, match="other scores"):
        engine.run_seeds(Service(seed=1).classifier(), 3, **options)


def test_seeds_with_no_folder_keep_one_count():
    service = Service()
    runs = engine.run_seeds(service.classifier(), 3, T=100, max_queries=450)
    assert runs[-1].config["queries_paid"] == sum(service.sizes) <= 450


@pytest.mark.parametrize(
    ("call", "spoil"), [(8, torch.zeros_like), (40, lambda logits: logits[:, :2]), (70, torch.zeros_like)]
)
def test_one_stray_answer_does_not_spoil_the_folder(call, spoil, tmp_path):
    service = Service(answer=lambda logits: spoil(logits) if len(service.sizes) == call else logits)
    with pytest.raises(SpoofError, match=r"random|another form"):
        engine.spoof(service.classifier(), 40, max_queries=900, checkpoint=tmp_path)
    result = engine.spoof(service.classifier(), 40, max_queries=900, checkpoint=tmp_path)
    assert result.images.equal(engine.spoof(Service().classifier(), 40).images)


def test_an_output_keeps_its_place_in_the_ledger(tmp_path):
    service = Service(answer=lambda logits: {"note": "ok", "z": -logits, "a": logits, "m": 2 * logits})
    for steps in (10, 20):
        result = engine.spoof(service.classifier(output=2), steps, max_queries=900, checkpoint=tmp_path)
        torch.testing.assert_close(result.logits, service.model(result.images))


@pytest.mark.parametrize("cap", [None, 10_000])
@pytest.mark.parametrize("speculation", [None, 4])
def test_the_cost_is_said_before_the_search(cap, speculation, caplog):
    service, said = Service(), []

    def hear(record):
        said.extend((sum(service.sizes), int(n)) for n in re.findall(r"at most (\d+)", record.getMessage()))
        return True

    with caplog.at_level(logging.INFO, "engine"), caplog.filtering(hear):
        engine.spoof(service.classifier(), 40, max_queries=cap, speculation=speculation)
    ((before, cost),) = said
    assert before <= 24
    assert cost / (speculation or 1) - 10 <= sum(service.sizes) - before <= cost


@pytest.mark.parametrize("size", [1, 2, 3])
@pytest.mark.parametrize("attack", ATTACKS)
def test_no_call_is_larger_than_batch_size_with_no_cap(attack, size):
    service = Service()
    ATTACKS[attack](service.classifier(), batch_size=size)
    assert max(service.sizes) == size


def test_a_cap_that_is_too_small_says_what_would_do():
    service = Service()
    with pytest.raises(SpoofError, match="too small"):
        engine.spoof(service.classifier(), max_queries=20)
    assert not service.sizes
    with pytest.raises(SpoofError, match="or more") as caught:
        engine.spoof(service.classifier(), max_queries=30)
    least = int(re.search(r"give (\d+)", str(caught.value))[1])
    assert engine.spoof(service.classifier(), max_queries=least).queries.min() >= 1


def test_a_random_service_is_still_refused():
    with pytest.raises(SpoofError, match="random"):
        engine.spoof(Service(answer=lambda logits: logits + torch.rand(6)).classifier(), max_queries=1000)


def test_named_outputs_and_a_fixed_batch_come_back_from_the_ledger(tmp_path):
    def answer(logits):
        assert len(logits) == 4
        return {"probabilities": logits.softmax(1).tolist(), "alarm": logits.amax(1).numpy()}

    def objective(logits, targets, features):
        return logits.gather(1, targets[:, None])[:, 0] - features["alarm"]

    service = Service(answer=answer)
    options = {"objective": objective, "features": "alarm"}
    for cap in (500, 2000):
        result = engine.spoof(service.classifier(max_batch=4), 40, max_queries=cap, checkpoint=tmp_path, **options)
        assert sum(service.sizes) <= cap
    assert result.images.equal(engine.spoof(service.classifier(max_batch=4), 40, **options).images)


def test_a_module_is_capped_too_also_on_a_gpu(device):
    model, sizes = small_cnn(), []
    model.register_forward_hook(lambda _, inputs, __: sizes.append(len(inputs[0])))
    result = engine.spoof(engine.Classifier(model, SHAPE, probe_now=False), 40, max_queries=75, device=device)
    assert sum(sizes) == result.config["queries_paid"] <= 75


def test_seeds_share_the_cap_from_the_command(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "paid.py").write_text(
        "import engine\n"
        "lenet = engine.Classifier('lenet')\n"
        "def service(images):\n"
        "    with open('bill', 'a') as bill:\n"
        "        bill.write('x' * len(images))\n"
        "    return lenet(images)\n"
        "def make():\n"
        "    return engine.Classifier(service, (1, 28, 28))\n"
    )
    for _ in range(2):
        assert main(["run", "paid.py:make", "--seeds", "3", "--max-queries", "600", "--out", "set"]) == 0
        assert 560 < len((tmp_path / "bill").read_text()) <= 600
    assert all(engine.Result.load(f"set/seed{seed}").queries.min() > 10 for seed in range(3))

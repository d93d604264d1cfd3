"""Never write these files again: they stand for those that users have."""

import shutil
from pathlib import Path

import pytest
import torch
from sieving import screen_small_models

import engine

STORED = Path(__file__).parents[1] / "stored"
MASK = torch.arange(28).expand(28, 28) >= 9


def lead(logits, targets):
    return logits.gather(1, targets[:, None])[:, 0] - logits.mean(1)


def sure(logits, targets):
    return lead(logits, targets) > 1


OPTIONS = {
    "sieve": {"screen": True, "backend": "delta"},
    "traded": {"mask": MASK, "max_pixels": 5, "backend": "delta"},
    "objective": {"objective": lead, "success": sure, "backend": "delta"},
    "paid": {"max_queries": 110},
}


def run(kind, model, steps=300, **options):
    return engine.spoof(model, steps, targets=[3, 7], device="cpu", **OPTIONS[kind] | options)


@pytest.mark.parametrize("kind", OPTIONS)
def test_a_stored_run_opens_replays_and_goes_on(kind, lenet, tmp_path, monkeypatch):
    screen_small_models(monkeypatch.setattr)
    shutil.copytree(STORED / f"format-1-{kind}", tmp_path, dirs_exist_ok=True)
    stored = engine.Result.load(tmp_path)
    torch.testing.assert_close(stored.logits, lenet(stored.images), atol=1e-4, rtol=0)
    last = int(stored.queries.max())
    assert stored.images_at(last).equal(stored.images)
    longer = run(kind, lenet, 350, checkpoint=tmp_path, **({"max_queries": 160} if kind == "paid" else {}))
    assert longer.config["id"] == stored.config["id"]
    assert longer.queries.min() > last
    assert longer.images_at(min(last, 256)).equal(stored.images_at(min(last, 256)))
    if kind == "objective":
        torch.testing.assert_close(stored.objective.float(), lead(stored.logits, stored.targets))
        assert stored.success.equal(sure(stored.logits, stored.targets))


def test_stored_adversarial_images_open(lenet):
    stored = engine.Adversarial.load(STORED / "format-1-adversarial")
    torch.testing.assert_close(stored.logits, lenet(stored.images), atol=1e-4, rtol=0)
    assert "untargeted PGD succeeds on 2 of 2" in stored.summary()

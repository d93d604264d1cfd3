import numpy as np
import pytest
import torch
from networks import small_classifier

import engine
from engine import SpoofError, SpoofSearch
from engine.kernels.pixel import log_odds

SHAPE, TARGETS = (3, 12, 10), [4, 1, 1]


@pytest.fixture(scope="module")
def classifier():
    return small_classifier()


@pytest.fixture(autouse=True)
def short_slices(monkeypatch):
    monkeypatch.setattr("engine.attacks.spoof.state.SLICE", 32)


def assert_as_spoof(result, classifier, T, **options):
    expected = engine.spoof(classifier, T, targets=TARGETS, seed=2, backend="reference", device="cpu", **options)
    for name in ("images", "accepted", "queries", "first_success", "pcr"):
        assert torch.equal(getattr(result, name), getattr(expected, name)), name
    torch.testing.assert_close(result.history.confidence, expected.history.confidence, atol=1e-4, rtol=0)


@pytest.mark.parametrize(
    ("library", "answer"),
    [
        ("torch", lambda z: z),
        ("numpy", lambda z: z.double().softmax(1).numpy()),
        ("numpy", lambda z: z.tolist()),
        ("numpy", list),
    ],
)
@pytest.mark.parametrize("copy", [True, False])
def test_the_same_images_as_spoof(classifier, library, answer, copy):
    search = SpoofSearch(SHAPE, TARGETS, seed=2, library=library)
    with torch.inference_mode(library == "torch"):
        for _ in range(101):
            images = search.ask(copy=copy)
            assert isinstance(images, np.ndarray) == (library == "numpy")
            search.tell(answer(classifier(images)))
    assert_as_spoof(search.result(), classifier, 100)


def test_cupy_arrays(classifier, cupy):
    search = SpoofSearch(SHAPE, TARGETS, seed=2, library="cupy")
    for _ in range(51):
        search.tell(cupy.asarray(classifier(torch.from_numpy(search.ask(copy=False).get())).numpy()))
    assert_as_spoof(search.result(), classifier, 50)


def test_ask_copies_or_lends():
    search = SpoofSearch(SHAPE, TARGETS, library="numpy")
    assert np.shares_memory(search.ask(copy=False), search.ask(copy=False))
    assert not np.shares_memory(search.ask(), search.ask(copy=False))


def test_refused_tells_results_and_saves_leave_the_state_whole(classifier, tmp_path):
    search = SpoofSearch(SHAPE, TARGETS, seed=2)
    with pytest.raises(SpoofError, match="before the first tell"):
        search.result()
    for step in range(71):
        with pytest.raises(SpoofError, match="must follow an ask"):
            search.tell(torch.zeros(3, 6))
        images = search.ask(copy=False)
        logits, asked = classifier(images), images.clone()
        for wrong in (
            logits[:2],
            logits[:, :4],
            logits.argmax(1),
            "scores",
            None,
            [[1.0, 2.0], [1.0], []],
            *[logits.softmax(1)][:step],
        ):
            with pytest.raises(SpoofError):
                search.tell(wrong)
        with pytest.raises(SpoofError):
            search.tell(objective=torch.zeros(4))
        if step % 9 == 5:
            early = search.result()
            assert early.queries.tolist() == [step - 1] * 3
            assert torch.equal(early.images, early.images_at(step - 1))
        if step % 20 == 0:
            search.save(tmp_path / "search")
            search = SpoofSearch.load(tmp_path / "search")
        assert torch.equal(search.ask(), asked)
        assert torch.equal(images, asked)
        search.tell(logits)
    assert_as_spoof(search.result(), classifier, 70)


def test_a_ready_made_objective(classifier, tmp_path):
    search = SpoofSearch(SHAPE, TARGETS, seed=2)
    for _ in range(81):
        search.tell(objective=log_odds(classifier(search.ask()), search.targets).numpy())
    result = search.result()
    assert torch.equal(result.images, engine.spoof(classifier, 80, targets=TARGETS, seed=2, device="cpu").images)
    torch.testing.assert_close(result.extras["objective"], log_odds(classifier(result.images), TARGETS))
    assert result.confidence.isnan().all()
    assert not result.success.any()
    result.save(tmp_path)
    assert "unscored" in engine.Result.load(tmp_path).summary()


def test_finished_targets_are_not_asked_again(classifier):
    search, asked = SpoofSearch(SHAPE, TARGETS, seed=2, stop_at=0.95), 0
    while not search.done:
        images = search.ask()
        asked += len(images)
        search.tell(classifier(images))
    result = search.result()
    assert asked == result.queries.sum() + 3
    assert_as_spoof(result, classifier, 10_000, stop_at=0.95)

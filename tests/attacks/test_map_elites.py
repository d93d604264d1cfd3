import pytest
import torch
from agreement import assert_equal_results
from networks import small_classifier

import engine
from engine.cli import main
from engine.kernels.climb.draw import Streams, draw_reference
from engine.kernels.elites.breed import Variation, breed_reference, levels_of
from engine.kernels.philox import PARENT_STREAM

pytestmark = pytest.mark.filterwarnings("error::UserWarning")
both = pytest.mark.parametrize("fool", [engine.direct_fool, engine.cppn_fool])


@pytest.fixture(scope="module")
def classifier():
    return small_classifier()


@both
def test_lenet_reaches_the_published_confidence(fool, lenet):
    result = fool(lenet, population=200, generations=200)
    assert result.confidence.quantile(0.5) >= 0.999
    assert result.queries.tolist() == [4000] * 10
    torch.testing.assert_close(result.logits, lenet(result.images))


def test_direct_fool_is_the_plain_loop(classifier):
    cells, children = torch.tensor([5, 0, 2]), torch.arange(8)
    archive, best = torch.zeros(3, 360, dtype=torch.int16), torch.zeros(3, dtype=torch.float64)
    for generation in range(12):
        step = torch.full((8,), generation)
        parents = draw_reference(Streams(4, 3, None, children, 0 * children + PARENT_STREAM), step, step + 1, 1)[0][0]
        offspring = breed_reference(archive, parents, Variation(4, 0, generation, int(0.1 * 2**32) + 1))
        confidences = classifier(levels_of(offspring).view(8, 3, 12, 10) / 255).double().softmax(1)[:, cells]
        for genes, scores in zip(offspring, confidences, strict=True):
            archive[scores > best], best = genes, best.maximum(scores)
    result = engine.direct_fool(classifier, 8, 12, targets=cells, seed=4, device="cpu")
    assert torch.equal(result.images.flatten(1), levels_of(archive) / 255)


@both
def test_a_run_does_not_depend_on_chunks_or_back_end(fool, classifier):
    variants = ({}, {"batch_size": 1}, {"batch_size": 7}, {"backend": "onnx"})
    first, *others = (fool(classifier, 20, 15, device="cpu", **options) for options in variants)
    assert first.accepted.sum() > 10
    assert all(torch.equal(other.images, first.images) for other in others)
    assert not torch.equal(fool(classifier, 20, 15, seed=1).images, first.images)


@both
def test_the_triton_kernels_give_the_same_run(fool, classifier, gpu):
    result = fool(classifier, 9, 5, precision="fp32", device=gpu)
    assert torch.equal(result.images, fool(classifier, 9, 5, device="cpu").images)


@both
@pytest.mark.parametrize("seed", range(3))
def test_an_elites_score_never_falls(fool, classifier, seed):
    result = fool(classifier, 4, 600, seed=seed)
    history = result.history
    assert history.confidence.diff().min() >= -1e-6
    assert (history.steps[0], history.steps[-1]) == (1, 600)
    assert len(history.steps) <= 251
    assert torch.equal(result.first_success > 0, result.success)
    first = fool(classifier, 4, 1, seed=seed).images
    assert torch.equal(result.pcr, (result.images != first).any(1).float().mean((1, 2)))
    torch.testing.assert_close(result.value_pcr, (result.images != first).float().mean((1, 2, 3)))


@both
def test_objective_and_stop_at(fool, classifier):
    lowered = fool(classifier, 20, 30, objective=lambda logits, targets: -logits[range(len(logits)), targets])
    assert (lowered.logits.diagonal() < fool(classifier, 20, 1).logits.diagonal() - 1).all()
    stopped = fool(classifier, 20, 100_000, stop_at=0.9)
    assert stopped.history.steps[-1] < 500
    assert stopped.confidence.min() >= 0.9


def test_saved_genomes_render_to_the_saved_images(classifier, tmp_path):
    result = engine.cppn_fool(classifier, 30, 150)
    result.save(tmp_path)
    loaded = engine.Result.load(tmp_path)
    assert_equal_results(loaded, result)
    assert torch.equal(engine.render_cppn(loaded.genomes, (12, 10)), loaded.images)
    large = engine.render_cppn(loaded.genomes[0], size=(111, 91))
    assert (large[0, :, ::10, ::10] - loaded.images[0]).abs().median() <= 1 / 255


@pytest.mark.parametrize("attack", ["direct", "cppn"])
def test_the_command(attack, tmp_path, capsys):
    arguments = [
        "run",
        "lenet",
        "--attack",
        attack,
        "--preset",
        "mnist",
        "--generations",
        "3",
        "--out",
        str(tmp_path),
    ]
    assert main(arguments) == 0
    config = engine.Result.load(tmp_path).config
    assert (config["attack"], config["population"], config["generations"]) == (attack, 200, 3)
    assert main([*arguments, "-T", "9"]) == 2
    assert "-T does not apply" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"population": 0}, "population must be at least 1"),
        ({"generations": 0}, "generations"),
        ({"targets": [1, 1]}, "repeated"),
        ({"backend": "delta"}, "whole images"),
        ({"init": "white"}, "no option init"),
    ],
)
def test_bad_input(classifier, options, message):
    with pytest.raises(engine.SpoofError, match=message):
        engine.cppn_fool(classifier, **options)

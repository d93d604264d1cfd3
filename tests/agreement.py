"""Whether two runs made the same decisions."""

import dataclasses

import torch

from engine import Result
from engine.kernels.climb.odds import odds_reference


def accepted_steps(result):
    return [set(s.tolist()) for s in result.extras["log_steps"].tensor_split(result.extras["log_offsets"][1:-1])]


def assert_same_climbs(result, reference, classifier, tie=None):
    """Climbs may part only at a near-tie: a proposal whose true gain, in fp64, is within fp32's own error."""
    exact = classifier.network(torch.device("cpu"), torch.float64)
    for row, (ours, theirs) in enumerate(zip(accepted_steps(result), accepted_steps(reference), strict=True)):
        if ours == theirs:
            assert torch.equal(result.images[row], reference.images[row])
            continue
        step = min(ours ^ theirs)
        taker = result if step in ours else reference
        images = torch.stack([taker.images_at(step - 1)[row], taker.images_at(step)[row]])
        logits = exact(classifier.normalise(images.double())).detach()
        gain = odds_reference(logits, result.targets[[row]])[0].diff().abs().item()
        rounding = (classifier(images) - logits).abs().max().item()
        assert gain <= (tie or 4 * rounding), f"row {row} parts at step {step}, where the true gain is {gain:.2g}"


def assert_equal_results(first, second):
    for field in dataclasses.fields(Result):
        ours, theirs = getattr(first, field.name), getattr(second, field.name)
        if field.name in ("labels", "config"):
            assert ours == theirs
        else:
            torch.testing.assert_close(ours, theirs, rtol=0, atol=0)

"""Score again, exactly, every proposal of a stretch of a finished climb, on the image that stood at its step."""

from collections.abc import Sequence

import torch

import engine
from engine.evaluate.choose import choose
from engine.evaluate.job import Job
from engine.evaluate.placed import PlacedModel
from engine.evaluate.protocol import EditEvaluator
from engine.evaluate.tables import EDITS
from engine.kernels.climb.advance import Kept
from engine.kernels.climb.draw import draw, make_streams
from engine.kernels.climb.odds import target_odds
from engine.models.modes import CPU, evaluating

_DEPTH = 8


@torch.no_grad()
def missed_gain(result: engine.Result, classifier: engine.Classifier, rows: Sequence[int], steps: range) -> float:
    """The share of the gain on offer to these rows that they did not take."""
    streams = make_streams(classifier.input_shape, result.targets, result.config["seed"], result.config["levels"])
    logs = result.extras["log_steps"].tensor_split(result.extras["log_offsets"][1:-1])
    missed = offered = 0.0
    with evaluating(classifier.model):
        job = Job(PlacedModel(classifier, CPU), 1, len(rows) * len(steps), speculation=_DEPTH)
        evaluator = choose(EDITS, job, result.config["backend"], "fp32").evaluator
        assert isinstance(evaluator, EditEvaluator)
        for row in rows:
            image, target = result.images_at(steps.start, [row]), result.targets[[row]]
            odds = target_odds(evaluator.begin(image, target), target)[0]
            accepted = [step for step in logs[row].tolist() if steps.start < step <= steps.stop]
            step = steps.start
            while step < steps.stop:
                end = min(step + _DEPTH, steps.stop, *accepted[:1])
                index, value = draw(
                    streams.of(slice(row, row + 1)), torch.tensor([step]), torch.tensor([end]), end - step
                )
                scores = target_odds(evaluator.query(index, value), target)[0]
                gains = (scores - odds).clamp(min=0) * (value != image.flatten()[index])[:, 0]
                offered += float(gains.sum())
                kept = Kept(torch.tensor([-1]), torch.tensor([-1]), value[-1])
                if accepted[:1] == [end]:
                    del accepted[0]
                    kept = Kept(torch.tensor([len(index) - 1]), index[-1], value[-1])
                    image.view(-1)[kept.place] = kept.value
                    odds, gains = scores[-1], gains[:-1]
                evaluator.commit(kept)
                missed += float(gains.sum())
                step = end
    return missed / offered

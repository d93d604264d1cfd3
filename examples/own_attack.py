"""SPOOF in twenty lines on `Scorer`. Change how the boxes are drawn, and it is another attack."""

import torch

import engine
from engine.kernels.pixel import log_odds, propose


def spoof(model, targets, steps):
    scorer = engine.Scorer(model, torch.zeros(len(targets), *model.input_shape))
    images, rows = scorer.images, torch.arange(len(targets))
    best = log_odds(scorer.logits, targets)
    for step in range(steps):
        index, value = propose(model.input_shape, targets, seed=0, step=step)
        channel, top, left = torch.unravel_index(index, model.input_shape)
        pixels = images[rows, :, top, left]
        pixels[rows, channel] = value
        score = log_odds(scorer.query(top, left, pixels[..., None, None]), targets)
        keep = score > best
        scorer.commit(keep)
        images[rows[keep], :, top[keep], left[keep]] = pixels[keep]
        best = score.where(keep, best)
    return images, best.sigmoid()


if __name__ == "__main__":
    images, confidence = spoof(engine.Classifier("lenet"), torch.arange(10), 300)
    print(f"median confidence {confidence.median():.2%}")

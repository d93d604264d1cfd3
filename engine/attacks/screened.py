"""Screened SPOOF: estimate each proposal's gain, try the promising ones together, and keep them if the score rose.

It takes Algorithm 1's proposals, but it reads the model's gradients, so it is not that algorithm.
"""

import os
from collections.abc import Iterator

import torch
from torch import Tensor

from ..evaluate.protocol import Screen
from ..kernels.advance import ACCEPTED, ACCEPTED_ON_TOP
from ..kernels.odds import odds_reference
from .wave import Wave

ROUND = int(os.environ.get("ROUND", 64))  # proposals estimated at once
FIRST_GROUP = float(os.environ.get("FIRST", 8))
GROW = float(os.environ.get("GROW", 1.2))
GOOD = float(os.environ.get("GOOD", 0.3))
TRIES = int(os.environ.get("TRIES", 2))


def screened_climb(wave: Wave, screen: Screen) -> Iterator[int]:
    """Take a wave through its slice. After each round, yields how many images the real model scored."""
    state = wave.climbs
    everyone = torch.arange(len(wave.rows), device=state.step.device)
    wave.effective_steps = torch.zeros_like(state.trace_mark, dtype=torch.int32)
    screen.begin(len(everyone))
    score, odds, top = _score(wave, screen, state.images, everyone)
    wave.begin(score.detach(), odds, top)
    screen.adopt(score, everyone, everyone)
    group = torch.full_like(state.odds, FIRST_GROUP)
    yield len(everyone)
    for first in range(0, len(wave.steps), ROUND):
        index, value = (drawn.T for drawn in wave.propose(min(ROUND, len(wave.steps) - first)))
        if (index < 0).all():
            return
        change = (value - state.images.flatten(1).gather(1, index.clamp(min=0))) * (index >= 0)
        gain, region = screen.estimate(index, change)
        gain, order = _promising(gain.nan_to_num(0, 0, 0) * (change != 0), region).sort(dim=1, descending=True, stable=True)
        state.step.add_((index >= 0).sum(1))
        rows, calls = everyone[gain[:, 0] > 0], 0
        for _ in range(TRIES):
            if not len(rows):
                break
            tried = (gain[rows] > 0) & (torch.arange(gain.shape[1], device=gain.device) < group[rows, None])
            member, rank = tried.nonzero(as_tuple=True)
            row, moment = rows[member], order[rows[member], rank]
            images = state.images[rows]
            images.flatten(1)[member, index[row, moment]] = value[row, moment]
            score, odds, top = _score(wave, screen, images, rows)
            calls += len(rows)

            rise = score.detach() - state.best[rows]
            rose, sizes = rise > 0, tried.sum(1)
            kept, stays = rows[rose], rose[member]
            state.images[kept], state.best[kept], state.odds[kept] = images[rose], score.detach()[rose], odds[rose].float()
            entries = (row[stays], first + moment[stays])
            state.trace_odds[entries] = state.odds[entries[0]]
            state.trace_mark[entries] = torch.where(top[member[stays]], ACCEPTED_ON_TOP, ACCEPTED).to(torch.int8)
            wave.effective_steps[entries] = state.step[entries[0]].int()
            if len(kept):
                screen.adopt(score, rose, kept)

            # A group grows while it delivers a fair part of its promise, and halves when it fails.
            delivered = rise > GOOD * (gain[rows] * tried).sum(1)
            group[rows] = torch.where(rose, (group[rows] * torch.where(delivered, GROW, 1 / GROW)), sizes / 2).clamp(1, ROUND / 2)
            rows = rows[~rose & (sizes > 1)]
        state.end.copy_(state.step.where(state.odds >= wave.goal.stop_odds, state.end))
        yield calls


def _promising(gain: Tensor, region: Tensor) -> Tensor:
    """Changes in one region disturb each other, so only the best of each counts."""
    places = torch.arange(gain.shape[1], device=gain.device)
    beaten = (gain[:, None] > gain[..., None]) | ((gain[:, None] == gain[..., None]) & (places < places[:, None]))
    return gain.masked_fill((beaten & (region[:, None] == region[..., None])).any(2), 0)


def _score(wave: Wave, screen: Screen, images: Tensor, rows: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    with torch.enable_grad():
        score, odds, top = wave.score(screen.score(images), odds_reference, rows)
    return score, odds.detach(), top

"""`screen="groups"`: estimate each proposal's gain, try the promising ones together, and keep them if the score rose.

It takes Algorithm 1's proposals, but it reads the model's gradients, so it is not that algorithm.
"""

from collections.abc import Iterator

import torch
from torch import Tensor

from ...evaluate.protocol import GroupScreen
from ...kernels.climb.advance import ACCEPTED, ACCEPTED_ON_TOP
from ...kernels.climb.odds import odds_reference
from .wave import Wave

ROUND = 64  # proposals estimated at once
_FIRST_GROUP, _GROWTH, _FAIR_SHARE = 8, 1.2, 0.3


def grouped_climb(wave: Wave, screen: GroupScreen) -> Iterator[int]:
    """Take a wave through its slice. After each round, yields how many images the real model scored."""
    state = wave.climbs
    everyone = torch.arange(len(wave.rows), device=state.step.device)
    wave.effective_steps = torch.zeros_like(state.trace_mark, dtype=torch.int32)
    screen.begin(len(everyone))
    score, odds, top = _score(wave, screen, state.images, everyone)
    wave.begin(score.detach(), odds, top)
    screen.adopt(score, everyone, everyone)
    group = torch.full_like(state.odds, _FIRST_GROUP)
    yield len(everyone)
    for first in range(0, len(wave.steps), ROUND):
        index, value = (drawn.T for drawn in wave.propose(min(ROUND, len(wave.steps) - first)))
        if (index < 0).all():
            return
        change = (value - state.images.flatten(1).gather(1, index.clamp(min=0))) * (index >= 0)
        gain, region = screen.estimate(index, change)
        gain = _promising(gain.nan_to_num(0, 0, 0) * (change != 0), region)
        rank = gain.argsort(dim=1, descending=True, stable=True).argsort(1)
        state.step.add_((index >= 0).sum(1))
        rows, calls = everyone[(gain > 0).any(1)], 0
        for _ in range(2):  # a group that fails is tried once more, halved
            if not len(rows):
                break
            tried = (gain[rows] > 0) & (rank[rows] < group[rows, None])
            rise = _try_groups(wave, screen, rows, tried, index[rows], value[rows], first)
            sizes = tried.sum(1)
            # A group grows while it delivers a fair share of its promise.
            factor = torch.where(rise > _FAIR_SHARE * (gain[rows] * tried).sum(1), _GROWTH, 1 / _GROWTH)
            group[rows] = torch.where(rise > 0, group[rows] * factor, sizes / 2).clamp(1, ROUND / 2)
            calls += len(rows)
            rows = rows[~(rise > 0) & (sizes > 1)]
        state.end.copy_(state.step.where(state.odds >= wave.goal.stop_odds, state.end))
        yield calls


def _try_groups(
    wave: Wave, screen: GroupScreen, rows: Tensor, tried: Tensor, index: Tensor, value: Tensor, first: int
) -> Tensor:
    """Apply each row's `tried` proposals together, and keep them where the score rose. Returns its rise."""
    state, images = wave.climbs, wave.climbs.images[rows]
    member, moment = tried.nonzero(as_tuple=True)
    images.flatten(1)[member, index[tried]] = value[tried]
    score, odds, top = _score(wave, screen, images, rows)
    rise = score.detach() - state.best[rows]
    rose = rise > 0
    if len(kept := rows[rose]):
        screen.adopt(score, rose, kept)
        state.images[kept] = images[rose]
        state.best[kept] = score.detach()[rose]
        state.odds[kept] = odds[rose].float()
        member, moment = member[rose[member]], moment[rose[member]]
        entries = (rows[member], first + moment)
        assert wave.effective_steps is not None
        wave.effective_steps[entries] = state.step[rows[member]].int()
        state.trace_odds[entries] = odds[member].float()
        if wave.goal.objective:
            wave.trace_objective[entries] = score.detach()[member].float()
        state.trace_mark[entries] = torch.where(top[member], ACCEPTED_ON_TOP, ACCEPTED).to(torch.int8)
    return rise


def _promising(gain: Tensor, region: Tensor) -> Tensor:
    """Changes in one region disturb each other, so only the best of each counts."""
    places = torch.arange(gain.shape[1], device=gain.device)
    beaten = (gain[:, None] > gain[..., None]) | ((gain[:, None] == gain[..., None]) & (places < places[:, None]))
    return gain.masked_fill((beaten & (region[:, None] == region[..., None])).any(2), 0)


def _score(wave: Wave, screen: GroupScreen, images: Tensor, rows: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    with torch.enable_grad():
        score, odds, top = wave.score(screen.score(images), odds_reference, rows)
    return score, odds.detach(), top

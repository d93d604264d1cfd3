"""A sieve's check on itself. Some rejected proposals are scored anyway, and what they gain sets its caution."""

import dataclasses
import math
from typing import Any, NamedTuple

import numpy as np

from ...evaluate.protocol import Costs

_SHORTEST_ROUND, _FIRST_ROUND, _LONGEST_ROUND = 16, 64, 512  # steps for one gradient
_ROUND_ASIDE = 128
_TRIAL = 48  # a sieve that starts audits everything, and half of it after this many steps
_MEMORY = 512  # steps, of a running mean
_AUDITED = 0.03  # about the mean of `_chance`
_FOR_GRADIENTS = 0.75  # of what caution spends: a fresh gradient prevents more misses than a margin of the same cost
_MOST_SPENT = 1.5
_LEARNING = 0.15  # the caution's growth, in e-folds, for a missed gain of average size
_BIGGEST_JUMP = math.log(3)
# Of what is on offer. Missing some only delays a climb, which matters less once that has flattened.
_LEAST_MISSED, _MOST_MISSED = 0.01, 0.06
_WORTHWHILE = 0.9  # of the time without a screen
_RISKED = 0.05  # of the work so far, that a sieve may have lost once it has paid for starting again
_NORMAL_QUANTILE = 1.96


def _chance(rank: np.ndarray) -> np.ndarray:
    """Of an audit, for a proposal behind this share of its round among the rejected. Most misses are near misses."""
    return 0.01 / (0.05 + rank)


class Round(NamedTuple):
    steps: range
    chances: np.ndarray  # that each proposal had of being scored
    scored: np.ndarray  # the places of those that are
    passes: np.ndarray  # which need no audit to be scored
    promising: float | None = None  # the share whose estimate is no loss. None if the sieve stands aside

    def until(self, end: int) -> "Round":
        steps = range(self.steps.start, min(self.steps.stop, end))
        return self._replace(steps=steps, scored=self.scored[self.scored < len(steps)])


@dataclasses.dataclass
class Audit:
    """One climb's. A checkpoint holds its fields, in this order."""

    caution: float = 1  # scales how often the gradient is renewed, and the margin
    promising: float = 0.3  # running mean: the share of proposals that an estimate lets through
    pace: float = 0  # running mean: the gain a step
    proven: float = 0  # the steps since it last stood aside
    proposals: float = 0
    screened: float = 0  # the proposals that were estimated
    passed: float = 0  # of those
    audited: float = 0
    gradients: float = 0
    accepted: float = 0
    gained: float = 0
    missed: float = 0  # Horvitz and Thompson's estimate
    missed_variance: float = 0

    def stands_aside(self, costs: Costs) -> bool:
        if not self.proven and self._loss(costs) + costs.gradient > _RISKED * self.proposals:
            return True
        return (costs.estimate + self._spending(costs)) / costs.rejection + self.promising + _AUDITED > _WORTHWHILE

    def round_length(self) -> int:
        return max(round(_FIRST_ROUND / self.caution), _SHORTEST_ROUND)

    def sift(self, steps: range, estimates: np.ndarray, draws: np.ndarray, costs: Costs) -> Round:
        """`draws` are uniform in [0, 1). The margin lets the best of the others pass, too."""
        promising = ~(estimates < 0)
        margin = self._spending(costs) - costs.gradient / self.round_length()
        order = np.argsort(-np.where(promising, np.inf, estimates), kind="stable")
        rank = (np.argsort(order) - promising.sum() + 0.5) / len(steps) - margin
        chances = np.where(rank < 0, 1, np.maximum(_chance(rank.clip(0)), 1 / (1 + self.proven / _TRIAL)))
        return Round(steps, chances, (draws < chances).nonzero()[0], rank < 0, promising.mean())

    def learn(self, done: Round, steps: int, gains: np.ndarray, costs: Costs | None) -> None:
        """From the round's first `steps`, and the gain of each of them that was scored: zero unless accepted.

        There are no `costs` before the sieve first starts, and the caution then stays as it is.
        """
        chances, passes = (values[done.scored[: len(gains)]] for values in (done.chances, done.passes))
        gained, accepted = gains.sum(), np.count_nonzero(gains)
        missed = gains * (1 - chances) / chances
        self.proposals += steps
        self.accepted += accepted
        self.gained += gained
        self.missed += missed.sum()
        self.missed_variance += (missed * missed).sum()
        weight = steps / min(self.proposals, _MEMORY + steps)
        self.pace += weight * (gained / steps - self.pace)
        self.promising += weight * ((accepted / steps if done.promising is None else done.promising) - self.promising)
        self.proven = 0 if done.promising is None else self.proven + steps
        if done.promising is not None:
            self.screened += steps
            self.gradients += 1
            self.passed += np.count_nonzero(passes)
            self.audited += np.count_nonzero(~passes)
        if costs and self.pace > 0:
            flatness = self.gained / (self.pace * self.proposals)
            allowed = min(max(_LEAST_MISSED * flatness, _LEAST_MISSED), _MOST_MISSED)
            # Half by size and half by number, since even a change that gains little opens the way for others.
            acceptance = self.accepted / self.proposals
            worth = (gains * acceptance / self.pace + (gains > 0)) / 2
            excess = (worth / chances)[~passes].sum() - allowed * steps * acceptance
            self.caution *= math.exp(min(_LEARNING * excess, _BIGGEST_JUMP))
            self.caution = max(
                self.caution / max(self._spending(costs) / _MOST_SPENT, 1), _FIRST_ROUND / _LONGEST_ROUND
            )

    def _loss(self, costs: Costs) -> float:
        """The work that it has cost so far, less what it has saved."""
        spared = self.screened - self.passed - self.audited
        return self.gradients * costs.gradient + self.screened * costs.estimate - spared * costs.rejection

    def _spending(self, costs: Costs) -> float:
        """On gradients and on the margin, in exact evaluations a step."""
        return self.caution * costs.gradient / _FIRST_ROUND / _FOR_GRADIENTS


def round_aside(first: int, end: int) -> Round:
    steps = range(first, min(first + _ROUND_ASIDE, end))
    return Round(steps, np.ones(len(steps)), np.arange(len(steps)), np.ones(len(steps), bool))


def findings(audits: np.ndarray, proposals: int) -> dict[str, Any]:
    """Over all climbs, each a row of `Audit`'s fields. The interval is for 95%."""
    total = Audit(*audits.sum(0).tolist())
    offered = total.gained + total.missed
    # The gamma interval of a weighted count (Tiwari, Clegg and Zou): its upper end allows for one more, average find.
    unseen = total.gained / max(total.accepted, 1) / _AUDITED if total.screened else 0
    low = _gamma_quantile(total.missed, total.missed_variance, -_NORMAL_QUANTILE)
    high = _gamma_quantile(total.missed + unseen, total.missed_variance + unseen**2, _NORMAL_QUANTILE)
    return {
        "screened": total.screened / proposals,
        "passed": (total.passed + proposals - total.screened) / proposals,
        "audited": total.audited / proposals,
        "gradients": int(total.gradients),
        "missed_gain": total.missed / offered if offered else 0.0,
        "missed_gain_interval": [bound / (total.gained + bound) if bound else 0.0 for bound in (low, high)],
    }


def _gamma_quantile(mean: float, variance: float, normal_quantile: float) -> float:
    """By Wilson and Hilferty's cube."""
    if not mean:
        return 0
    spread = variance / (9 * mean**2)
    return mean * max(1 - spread + normal_quantile * math.sqrt(spread), 0) ** 3

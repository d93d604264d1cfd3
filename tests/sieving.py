"""Makes the sieve work on models that are too light to repay it. As a script, it is the command with that change."""

import sys

from engine.attacks.spoof import attack, state
from engine.cli import main
from engine.evaluate.protocol import Costs
from engine.evaluate.screen.estimators import make_estimator


def screen_small_models(patch):
    def as_on_a_large_model(job, exact):
        estimator = make_estimator(job, exact)
        estimator.costs = Costs(gradient=3, estimate=0.1)
        return estimator

    patch(attack, "make_estimator", as_on_a_large_model)
    patch(attack, "first_screened_step", lambda *_: 64)
    patch(state, "SLICE", 256)


if __name__ == "__main__":
    screen_small_models(setattr)
    sys.exit(main(sys.argv[1:]))

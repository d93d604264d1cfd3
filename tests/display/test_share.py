import numpy as np
import pytest

from engine.display.share import share_of


def test_independent_cases_get_wilsons_interval():
    """Newcombe's (1998) examples."""
    for hits, total, interval in ((81, 263, (0.2553, 0.3662)), (0, 20, (0, 0.1611)), (1, 29, (0.0061, 0.1718))):
        share = share_of(np.arange(total) < hits, np.arange(total))
        assert (share.low, share.high) == pytest.approx(interval, abs=1e-4)


@pytest.mark.parametrize("photographs", [10, 60])
def test_the_interval_covers_the_truth_where_a_photographs_cases_go_alike(photographs):
    random, groups = np.random.default_rng(0), np.arange(photographs).repeat(12)
    draws = (random.random(len(groups)) < random.beta(0.7, 0.3, photographs)[groups] for _ in range(2000))
    shares = [share_of(hits, groups) for hits in draws]
    assert 0.935 <= np.mean([share.low <= 0.7 <= share.high for share in shares]) <= 0.98

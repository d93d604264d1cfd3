"""Whole numbers: checking those that users give, and rounding sizes."""

import operator
from typing import SupportsIndex

from .errors import SpoofError

MAX_STEPS = 2**31 - 1
MAX_SEED = 2**63 - 1


def whole_number(name: str, number: object, lowest: int, highest: int = MAX_STEPS) -> int:
    if isinstance(number, bool) or not isinstance(number, SupportsIndex):
        raise SpoofError(f"{name} must be a whole number, not {number!r}")
    whole = operator.index(number)
    if not lowest <= whole <= highest:
        bound = f"at least {lowest}" if whole < lowest else f"at most {highest:,}"
        raise SpoofError(f"{name} must be {bound}, not {whole}")
    return whole


def ceil_div(count: int, size: int) -> int:
    return -(-count // size)


def power_of_two(at_least: int) -> int:
    return 1 << max(at_least - 1, 0).bit_length()

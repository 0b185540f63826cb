"""Telling growth from noise."""

from collections.abc import Sequence


def is_rising(readings: Sequence[int]) -> bool:
    """Whether both the lowest and the highest reading rise from third to third, and the last
    third lies wholly above the first. One step up does not pass, nor does a rise that fell back.
    """
    third = len(readings) // 3
    if not third:
        return False
    first, middle, last = readings[:third], readings[third:-third], readings[-third:]
    return (
        min(first) < min(middle) < min(last)
        and max(first) < max(middle) < max(last)
        and max(first) < min(last)
    )

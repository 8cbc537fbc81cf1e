"""Reward comparisons that tolerate rounding: 0.1 + 0.2 equals 0.3, even if a judge computes in float32."""

from collections.abc import Sequence

_FLOAT64_ERROR = 1e-12
_FLOAT32_ERROR = 2.5e-7
# Large rewards that differ by more than this are different, although float32 could not tell them apart.
_LARGEST_FLOAT32_GAP = 1e-6


def tolerance(scale: float) -> float:
    """Return the largest difference that rounding can explain between numbers of about this size."""
    of_float32 = min(_FLOAT32_ERROR * abs(scale), _LARGEST_FLOAT32_GAP)
    return max(_FLOAT64_ERROR * max(abs(scale), 1.0), of_float32)


def reaches(value: float, threshold: float) -> bool:
    return value >= threshold - tolerance(threshold)


def are_equal(values: Sequence[float]) -> bool:
    """Return whether all values are equal up to rounding. This is true for an empty sequence."""
    return not values or reaches(min(values), max(values))

"""95% confidence intervals. Tasks are the independent samples, so more tasks help more than more seeds."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from statistics import NormalDist, fmean, stdev

from scipy.special import stdtrit

_QUANTILE = 0.975


@dataclass(frozen=True)
class Estimate:
    """A mean and the bounds of its 95% interval.

    The bounds are None if the values have no variance. All three fields are None if the mean is unknown.
    """

    value: float | None
    low: float | None
    high: float | None

    def scaled(self, factor: float) -> "Estimate":
        def scale(number: float | None) -> float | None:
            return None if number is None else number * factor

        return Estimate(scale(self.value), scale(self.low), scale(self.high))

    def ends(self, spec: str) -> str:
        return "none" if self.low is None else f"{self.low:{spec}} to {self.high:{spec}}"

    def __format__(self, spec: str) -> str:
        return "unknown" if self.value is None else f"{self.value:{spec}} ({self.ends(spec)})"


UNKNOWN = Estimate(None, None, None)


def mean_interval(values: Sequence[float], least: float = -math.inf, most: float = math.inf) -> Estimate:
    """Return the mean with its Student's t interval, clipped to the range from `least` to `most`."""
    if len(values) == 0:
        return UNKNOWN
    mean = fmean(values)
    count = len(values)
    if len(set(values)) < 2:
        return Estimate(mean, None, None)
    margin = float(stdtrit(count - 1, _QUANTILE)) * stdev(values) / math.sqrt(count)
    return Estimate(mean, max(mean - margin, least), min(mean + margin, most))


def difference_interval(differences: Sequence[float]) -> Estimate:
    """Return the mean of paired differences of rates, with Agresti and Min's interval.

    It adds half a task in each direction and one tie, so that the interval holds when few tasks differ, or all do.
    """
    if len(differences) == 0:
        return UNKNOWN
    mean = fmean(differences)
    count = len(differences) + 2
    centre = sum(differences) / count
    variance = (sum(one * one for one in differences) + 1) / count - centre**2
    margin = NormalDist().inv_cdf(_QUANTILE) * math.sqrt(variance / count)
    return Estimate(mean, max(min(centre - margin, mean), -1.0), min(max(centre + margin, mean), 1.0))


def rate_interval(rates: Sequence[float], episodes: int) -> Estimate:
    """Return the mean of the tasks' success rates with Wilson's interval. `episodes` is the total over all tasks.

    The interval uses Kish's effective sample size, which lies between the number of tasks (if each task always has the
    same outcome) and the number of episodes.
    """
    if len(rates) == 0:
        return UNKNOWN
    rate = fmean(rates)
    tasks = len(rates)
    variance = fmean((one - rate) ** 2 for one in rates)
    # Few tasks or few failures estimate the variance poorly. Adding to both terms shrinks the size towards `tasks`.
    size = min(tasks * (rate * (1 - rate) + 1 / tasks) / (variance + 1 / tasks), episodes)
    z = NormalDist().inv_cdf(_QUANTILE)
    centre = (rate + z * z / (2 * size)) / (1 + z * z / size)
    margin = z * math.sqrt(rate * (1 - rate) / size + z * z / (4 * size * size)) / (1 + z * z / size)
    return Estimate(rate, max(min(centre - margin, rate), 0.0), min(max(centre + margin, rate), 1.0))

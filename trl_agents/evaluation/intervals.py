"""95% intervals. Tasks are the independent draws: more seeds on the same tasks say less than more tasks would."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from statistics import NormalDist, fmean, stdev

from scipy.special import stdtrit

_QUANTILE = 0.975


@dataclass(frozen=True)
class Estimate:
    """A mean, and the ends of its 95% interval. The ends are None where values without any spread give no interval.

    All three are None for a figure that is unknown.
    """

    value: float | None
    low: float | None
    high: float | None

    def scaled(self, factor: float) -> "Estimate":
        value, low, high = (None if one is None else one * factor for one in (self.value, self.low, self.high))
        return Estimate(value, low, high)

    def ends(self, spec: str) -> str:
        return "none" if self.low is None else f"{self.low:{spec}} to {self.high:{spec}}"

    def __format__(self, spec: str) -> str:
        return "unknown" if self.value is None else f"{self.value:{spec}} ({self.ends(spec)})"


UNKNOWN = Estimate(None, None, None)


def mean_interval(values: Sequence[float], least: float = -math.inf, most: float = math.inf) -> Estimate:
    """Student's t, cut to what the mean can be."""
    if len(values) == 0:
        return UNKNOWN
    mean = fmean(values)
    count = len(values)
    if len(set(values)) < 2:
        return Estimate(mean, None, None)
    margin = float(stdtrit(count - 1, _QUANTILE)) * stdev(values) / math.sqrt(count)
    return Estimate(mean, max(mean - margin, least), min(mean + margin, most))


def difference_interval(differences: Sequence[float]) -> Estimate:
    """Agresti and Min's interval for the mean of paired differences of rates.

    Half a task each way and one without a difference are added, so that it holds where few tasks differ, or all do.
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
    """Wilson's interval for the mean of the tasks' success rates, which come from so many episodes in all.

    Its sample size is that of independent trials with the same variance (Kish). That lies between the number of
    tasks, where a task always comes out the same, and the number of episodes.
    """
    if len(rates) == 0:
        return UNKNOWN
    rate = fmean(rates)
    tasks = len(rates)
    variance = fmean((one - rate) ** 2 for one in rates)
    # Few tasks, or few failures, say little of the variance. Both terms are raised, which draws the size to `tasks`.
    size = min(tasks * (rate * (1 - rate) + 1 / tasks) / (variance + 1 / tasks), episodes)
    z = NormalDist().inv_cdf(_QUANTILE)
    centre = (rate + z * z / (2 * size)) / (1 + z * z / size)
    margin = z * math.sqrt(rate * (1 - rate) / size + z * z / (4 * size * size)) / (1 + z * z / size)
    return Estimate(rate, max(min(centre - margin, rate), 0.0), min(max(centre + margin, rate), 1.0))

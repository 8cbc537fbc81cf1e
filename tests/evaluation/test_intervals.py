import numpy as np
import pytest
from scipy import stats

from trl_agents.evaluation.intervals import difference_interval, mean_interval, rate_interval


@pytest.mark.parametrize(("wins", "tasks"), [(0, 5), (5, 5), (3, 10), (120, 140), (1, 1)])
def test_with_one_seed_the_interval_is_wilsons(wins, tasks):
    estimate = rate_interval([1] * wins + [0] * (tasks - wins), tasks)
    assert (estimate.low, estimate.high) == pytest.approx(stats.binomtest(wins, tasks).proportion_ci(method="wilson"))


def test_seeds_that_always_agree_add_nothing():
    assert rate_interval([1, 1, 0, 0, 1], 50) == rate_interval([1, 1, 0, 0, 1], 5)


@pytest.mark.parametrize("likeness", [0.2, 1, 50])
def test_with_several_seeds_it_covers_the_true_rate(likeness):
    rng = np.random.default_rng(0)
    estimates = [rate_interval(rng.binomial(3, rng.beta(4 * likeness, likeness, 30)) / 3, 90) for _ in range(1500)]
    assert 0.925 <= np.mean([one.low <= 0.8 <= one.high for one in estimates]) <= 0.98


def test_means_get_students_interval_within_their_bounds():
    values = [0.2, 0.9, 0.7]
    estimate = mean_interval(values)
    assert (estimate.low, estimate.high) == pytest.approx(stats.ttest_1samp(values, 0).confidence_interval())
    assert f"{mean_interval(values, 0, 1):.1f}" == "0.6 (0.0 to 1.0)"
    assert f"{mean_interval([2.0]):.1f}" == "2.0 (none)"
    assert mean_interval([1.0, 1.0]).low is None


@pytest.mark.parametrize(("tasks", "seeds"), [(1, 50), (13, 3), (140, 3)])
def test_one_failure_never_raises_the_lower_end(tasks, seeds):
    nearly = rate_interval([1] * (tasks - 1) + [1 - 1 / seeds], tasks * seeds)
    assert nearly.low <= rate_interval([1] * tasks, tasks * seeds).low


@pytest.mark.parametrize(("tasks", "better", "worse"), [(24, 0.05, 0), (140, 0.01, 0), (64, 0.3, 0.2), (5, 0.9, 0)])
def test_a_paired_difference_is_covered_even_where_few_tasks_differ(tasks, better, worse):
    draws = np.random.default_rng(0).choice([1, -1, 0], (1000, tasks), p=[better, worse, 1 - better - worse])
    estimates = map(difference_interval, draws.tolist())
    assert np.mean([one.low <= better - worse <= one.high for one in estimates]) >= 0.92

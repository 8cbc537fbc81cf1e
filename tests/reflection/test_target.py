import pytest
import torch

from trl_agents.reflection import ricol_target

OLD, INFORMED = torch.tensor([0.5, 0.25, 0.25]), torch.tensor([0.04, 0.64, 0.32])


@pytest.mark.parametrize(
    ("target", "weights"),
    [("product", [0.5 * 0.2, 0.25 * 0.8, 0.25 * 0.32**0.5]), ("ratio", [0.02**0.5, 0.4, 0.08**0.5])],
)
def test_targets_worked_by_hand(target, weights):
    assert ricol_target(OLD.log(), INFORMED.log(), 2, target).tolist() == pytest.approx(
        [weight / sum(weights) for weight in weights]
    )


def test_idle_feedback_sharpens_the_product_and_leaves_the_ratio_alone():
    assert ricol_target(OLD.log(), OLD.log(), 3)[0] > 0.55
    torch.testing.assert_close(ricol_target(OLD.log(), OLD.log(), 1.4, "ratio"), OLD)


@pytest.mark.parametrize("target", ["product", "ratio"])
def test_batches_may_be_padded_with_minus_infinity(target):
    old, informed = (torch.cat([p, torch.zeros(1)]).log().expand(2, 5, 4) for p in (OLD, INFORMED))
    expected = torch.cat([ricol_target(OLD.log(), INFORMED.log(), 2, target), torch.zeros(1)])
    torch.testing.assert_close(ricol_target(old, informed, 2, target), expected.expand(2, 5, 4))


@pytest.mark.parametrize(
    ("alpha", "target", "name"), [(0, "product", "alpha"), (0.9, "ratio", "alpha"), (2, "x", "target")]
)
def test_bad_settings_are_named(alpha, target, name):
    with pytest.raises(ValueError, match=f"`{name}`"):
        ricol_target(OLD.log(), INFORMED.log(), alpha, target)

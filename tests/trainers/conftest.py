import pytest
import torch

from trl_agents.models import runner

PASSED = {}


def remembering(check):
    def remembered(model):
        parameters = [parameter.detach() for parameter in model.parameters()]
        if not all(parameter.is_cpu for parameter in parameters):
            return check(model)
        key = (check, repr(model), repr(vars(model.config)), model.training, torch.is_autocast_enabled("cpu"))
        key += tuple((parameter.dtype, hash(parameter.float().numpy().tobytes())) for parameter in parameters)
        if key in PASSED:
            return PASSED[key]
        if (result := check(model)) in (True, (True, True)):
            PASSED[key] = result
        return result

    return remembered


@pytest.fixture(autouse=True)
def each_model_is_probed_once(monkeypatch):
    """Hundreds of runs here start from the same model.

    One with other weights, modules or config, or that fails, is tried anew. Hooks and patched methods are not noticed.
    """
    for name in ("probe", "can_refill"):
        monkeypatch.setattr(runner, name, remembering(getattr(runner, name)))

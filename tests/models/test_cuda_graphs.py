"""What is asked of CUDA on a rank whose GPU is not the current one, with stand-ins. test_gpu.py has the real thing."""

import warnings
from contextlib import contextmanager, nullcontext
from unittest.mock import ANY, Mock, call

import pytest
import torch

from tests.models.test_decoding import LIMITS, PROMPTS, assert_plain, drain
from tests.tiny import tiny_model
from trl_agents._utils import hardware
from trl_agents._utils.ranks import join_launched_ranks
from trl_agents.models import cuda_graphs
from trl_agents.models.cuda_graphs import CUDAGraphs
from trl_agents.models.decoding import ContinuousSampler
from trl_agents.models.prefix_cache import PrefixCache

SECOND = torch.device("cuda", 1)


@pytest.fixture
def cuda(monkeypatch):
    """A `torch.cuda` that knows its current device, and notes it at each capture and replay."""
    fake = Mock(current=torch.device("cuda", 0), seen=[])

    @contextmanager
    def device(chosen):
        before = fake.current
        fake.current = chosen
        yield
        fake.current = before

    @contextmanager
    def graph(*_, **__):
        fake.seen.append(fake.current)
        yield

    fake.CUDAGraph.return_value.replay = lambda: fake.seen.append(fake.current)
    fake.configure_mock(device=device, graph=graph, stream=nullcontext)
    monkeypatch.setattr(cuda_graphs, "torch", Mock(cuda=fake))
    monkeypatch.setattr(cuda_graphs, "_side_stream", Mock())
    return fake


def test_a_step_is_captured_and_replayed_on_the_gpu_of_the_weights(cuda):
    replay = CUDAGraphs(SECOND)(lambda: "output")
    assert replay() == "output"
    assert cuda.seen == [SECOND, SECOND] and cuda.current.index == 0


def test_an_empty_graph_is_never_replayed(cuda, caplog):
    @contextmanager
    def empty_graph(*_, **__):
        yield
        warnings.warn("The CUDA Graph is empty. This usually means that the graph was attempted", stacklevel=1)

    cuda.graph = empty_graph
    model = tiny_model()
    assert_plain(
        model, drain(ContinuousSampler(model, LIMITS, 4, PrefixCache(1000), 1000, CUDAGraphs(SECOND)), PROMPTS)
    )
    assert "CUDA graphs are not used" in caplog.text and not cuda.seen


def test_ranks_that_an_evaluation_joins_can_train_over_nccl(monkeypatch):
    """A trainer keeps the default group that it finds."""
    calls = Mock()
    monkeypatch.setenv("WORLD_SIZE", "2")
    monkeypatch.setattr(hardware, "own_device", lambda: torch.device("cuda", 1))
    monkeypatch.setattr(torch.accelerator, "set_device_index", calls.set_device)
    monkeypatch.setattr(torch.distributed, "init_process_group", calls.join)
    join_launched_ranks()
    assert calls.mock_calls == [call.set_device(torch.device("cuda", 1)), call.join("cpu:gloo,cuda:nccl", timeout=ANY)]

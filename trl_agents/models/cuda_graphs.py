"""Captures a decoding step as a CUDA graph, so that the host launches it in one call."""

import warnings
from collections.abc import Callable
from functools import cache

import torch
from torch import Tensor

Step = Callable[[], Tensor]


class CUDAGraphs:
    """The `capture` function of `ContinuousSampler`. Its graphs share a memory pool, since only one runs at a time.

    Args:
        device: The GPU that holds the weights, which need not be the current one.
    """

    def __init__(self, device: torch.device) -> None:
        self._device = device
        # A memory pool lives only as long as one of its graphs.
        self._last: torch.cuda.CUDAGraph | None = None

    def __call__(self, step: Step) -> Step:
        """Record `step`, and return a function that replays it. Raises `RuntimeError` if it cannot be recorded."""
        with torch.cuda.device(self._device):
            current = torch.cuda.current_stream()
            side = _side_stream(self._device)
            side.wait_stream(current)
            try:
                with torch.cuda.stream(side):
                    _warm_up(step)
                    graph, output = self._record(step, side)
            finally:
                current.wait_stream(side)
        self._last = graph

        def replay() -> Tensor:
            with torch.cuda.device(self._device):
                graph.replay()
            return output

        return replay

    def _record(self, step: Step, stream: torch.cuda.Stream) -> tuple[torch.cuda.CUDAGraph, Tensor]:
        graph = torch.cuda.CUDAGraph()
        pool = self._last.pool() if self._last else None
        with warnings.catch_warnings(record=True, action="always") as caught:  # noqa: SIM117
            # NCCL's own thread may use the GPU meanwhile.
            with torch.cuda.graph(graph, pool=pool, stream=stream, capture_error_mode="thread_local"):
                output = step()
        # PyTorch only warns about an empty graph, whose replays would return the same token forever.
        if any("Graph is empty" in str(warning.message) for warning in caught):
            raise RuntimeError(f"the step ran no kernel on {self._device}")
        return graph, output


def _warm_up(step: Step) -> None:
    # Lazy initialisation, such as autocast's copies of the weights, must happen outside the graph.
    step()
    # A model that synchronises with the GPU raises here, where that is harmless, instead of during a capture.
    before = torch.cuda.get_sync_debug_mode()
    with warnings.catch_warnings(action="ignore"):
        # PyTorch warns that this mode is a prototype.
        torch.cuda.set_sync_debug_mode("error")
    try:
        step()
    finally:
        torch.cuda.set_sync_debug_mode(before)


@cache
def _side_stream(device: torch.device) -> torch.cuda.Stream:
    """Return the device's capture stream. It is cached, because every stream that is used keeps its own workspace."""
    return torch.cuda.Stream(device)

"""ALFWorld as if behind a real tool: each observation has a request id and a clock, and some actions fail."""

import random
from dataclasses import replace
from typing import Any

from trl_agents import TimeStep
from trl_agents.envs import ALFWorld

FAILURE_RATE = 0.15


class NoisyTools:
    """An environment factory. Its environments draw from one generator, so a run in one process can be repeated."""

    def __init__(self, suite: ALFWorld, seed: int) -> None:
        self._suite = suite
        self._rng = random.Random(seed)

    def __call__(self) -> "_Noisy":
        return _Noisy(self._suite(), self._rng)


class _Noisy:
    def __init__(self, environment: Any, rng: random.Random) -> None:
        self._environment = environment
        self._rng = rng

    def reset(self, **task: Any) -> TimeStep:
        return self._stamped(self._environment.reset(**task))

    def step(self, action: str) -> TimeStep:
        # The game answers "Nothing happens." to a command that it does not know.
        fails = self._rng.random() < FAILURE_RATE
        return self._stamped(self._environment.step("fail" if fails else action))

    def _stamped(self, time_step: TimeStep) -> TimeStep:
        clock = ":".join(f"{self._rng.randrange(limit):02}" for limit in (24, 60, 60))
        stamp = f"(request={self._rng.getrandbits(32):08x}, time={clock})"
        return replace(time_step, observation=f"{time_step.observation} {stamp}")

"""An environment of ALFWorld's sizes that needs no data, for timing."""

import random
import time

from trl_agents import TimeStep

_WORDS = 200


class Rooms:
    """Random words. A task has standing text and 30 actions, and each action leads to a room of its own."""

    def reset(self, seed, standing, observed):
        self.seed = seed
        self.observed = observed
        self.actions = [self._words(f"action {n}", 4) for n in range(30)]
        return TimeStep(self._words("start", observed), self.actions, goal=self._words("goal", standing))

    def step(self, action):
        return TimeStep(self._words(action, self.observed), self.actions, reward=float(action == self.actions[0]))

    def _words(self, place, count):
        return " ".join(f"w{n}" for n in random.Random(f"{self.seed} {place}").choices(range(2, _WORDS), k=count))


class SleepyRooms(Rooms):
    """Each step takes 0 to 200 ms, and the same whenever it is played."""

    def reset(self, **task):
        self.actions_so_far = []
        return super().reset(**task)

    def step(self, action):
        self.actions_so_far.append(action)
        time.sleep(random.Random(repr(self.actions_so_far)).uniform(0, 0.2))
        return super().step(action)

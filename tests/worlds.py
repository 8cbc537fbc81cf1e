"""Small environments for tests."""

import os
import re
import resource
import sys
from contextlib import closing
from functools import cache

from trl_agents import TimeStep
from trl_agents.envs.adapters import ToolAdapter
from trl_agents.episodes import Decision
from trl_agents.rollout.loop import EpisodeLoop, assign_tasks
from trl_agents.rollout.pool import LocalPool


class Corridor:
    """Walk right to the exit. The actions differ in length and number, and one is a prefix of another."""

    def reset(self, length, **_):
        self.length, self.position = length, 0
        return self._look(goal=f"walk {length} rooms", rules="A corridor.")

    def step(self, action):
        self.position = max(0, self.position + {"go right": 1, "go": -1}.get(action, 0))
        won = self.position == self.length
        return self._look(reward=float(won), terminated=won or action == "give up", success=won)

    def _look(self, **outcome):
        actions = ["go", "go right", "give up"] if self.position else ["go", "go right"]
        return TimeStep(f"room {self.position}", actions, score=self.position / self.length, **outcome)


class GuidedCorridor(Corridor):
    def _look(self, **outcome):
        return super()._look(expert_action="go right", **outcome)


class Lock:
    """Press the key that is shown, three times. Only the last press is rewarded, and a wrong one ends the episode."""

    def reset(self, code):
        self.keys = list(code)
        return TimeStep(code[0] * 8, ["a", "b"])

    def step(self, action):
        if action != self.keys.pop(0):
            return TimeStep("jammed", terminated=True)
        if self.keys:
            return TimeStep(self.keys[0] * 8, ["a", "b"])
        return TimeStep("open", reward=1, terminated=True, success=True)


class Silent:
    """One step, which pays what the task says. It never tells whether that was a win."""

    def reset(self, pay=0, **_):
        self.pay = pay
        return TimeStep("Which one?", ["a", "b"])

    def step(self, action):
        return TimeStep("Noted.", reward=self.pay, terminated=True)


class Abacus:
    """A tool class, as TRL takes them."""

    def reset(self, target, **_):
        self.target, self.total = target, 0

    def add(self, amount: int, times: int = 1) -> int:
        """Add to the total.

        Args:
            amount: What to add.
            times: How often.
        """
        self.total += amount * times
        return self.total

    def get_reward(self, final_answer):
        return float(self.total == self.target and final_answer == "Done.")


def abacus_with_threshold():
    return ToolAdapter(Abacus(), success_reward=1)


def abacus_tasks(targets=(6, 4)):
    return _dataset([{"prompt": f"Reach {target}.", "target": target} for target in targets])


def corridor_tasks(lengths=(1, 2, 3)):
    return _corridor_tasks(*lengths)


@cache
def _corridor_tasks(*lengths):
    return _dataset([{"task_id": f"task-{i}", "length": length} for i, length in enumerate(lengths)])


class Treacherous(Corridor):
    """A corridor that fails in the way that its task's `trouble` names, at the second step or in `reset`."""

    def reset(self, trouble=None, **task):
        self.trouble, self.steps = trouble, 0
        if trouble == "reset":
            raise KeyError("no such room")
        return super().reset(**task)

    def step(self, action):
        self.steps += 1
        if self.steps == 2:
            self.break_down()
        return super().step(action)

    def break_down(self):
        if self.trouble == "raise":
            raise RuntimeError("the floor gave way")
        if self.trouble == "exit":
            sys.exit(3)
        if self.trouble == "hang":
            # Compiled code that never lets go of the interpreter's lock.
            re.match(r"(a+)+b", "a" * 99)
        if self.trouble == "die":
            os._exit(7)
        if self.trouble == "crash":
            resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
            os.abort()


def troubled_tasks(*troubles):
    return _dataset([{"task_id": f"task-{i}", "length": 3, "trouble": t} for i, t in enumerate(troubles)])


def play_script(factory, actions, limit=50, **task):
    """The episode that these actions make."""
    remaining = iter(actions)
    with closing(LocalPool(factory)) as pool:
        played = EpisodeLoop(pool, limit, 0).play(
            assign_tasks([task], [0], 1, 0), lambda *_: [Decision(next(remaining))]
        )
    return played.episodes[0]


def _dataset(rows):
    # Imported late, since every worker process of the tests loads this module.
    from datasets import Dataset

    return Dataset.from_list(rows)

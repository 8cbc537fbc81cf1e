"""Small environments for tests."""

from datasets import Dataset

from trl_agents import TimeStep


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


def corridor_tasks(lengths=(1, 2, 3)):
    return Dataset.from_list([{"task_id": f"task-{i}", "length": length} for i, length in enumerate(lengths)])

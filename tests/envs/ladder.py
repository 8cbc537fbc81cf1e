"""Environments written for OpenEnv."""

from openenv.core.env_server import Action, Environment, Observation, State


class Climb(Action):
    rungs: int


class Ladder(Observation):
    height: int
    legal_actions: list[int]


class LadderEnvironment(Environment[Climb, Ladder, State]):
    SUPPORTS_CONCURRENT_SESSIONS = True

    def reset(self, seed=None, length=1):
        self.height, self.length = 0, length
        return Ladder(height=0, legal_actions=[1, 2])

    def step(self, action, timeout_s=None):
        self.height += action.rungs
        outcome = dict(done=self.height >= self.length, reward=float(self.height == self.length))
        return Ladder(height=self.height, legal_actions=[1, 2], **outcome)

    @property
    def state(self):
        return State()


class Say(Action):
    words: str = ""


class Parrot(Environment):
    state = reset = step = None

    async def reset_async(self, **_):
        return Ladder(height=0, legal_actions=[])

    async def step_async(self, action: "Say"):
        return Ladder(height=len(action.words), legal_actions=[], done=True)

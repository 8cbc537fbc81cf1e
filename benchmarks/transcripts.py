"""How a transcript's time grows with its length: `python -m benchmarks.transcripts`.

Episodes of 50 and of 500 steps reach the prompt's limit within their first steps, so in proportion the ratio is 10.
A model's time would hide the rest, so here the replies cost nothing.
"""

import itertools
import time
from contextlib import closing

from tests.chats import dictated_backend, shipped_tokenizer
from trl_agents import TimeStep
from trl_agents.policy.modes import make_mode
from trl_agents.policy.settings import ActingSettings
from trl_agents.rollout.loop import assign_tasks
from trl_agents.rollout.play import play
from trl_agents.rollout.pool import LocalPool

REPLIES = {
    "generate": "<think>The way goes on.</think><action>on</action>",
    "tool": '<tool_call>\n{"name": "walk", "arguments": {"way": "on"}}\n</tool_call>',
}
REPEATS = 3


def walk(way: str) -> str:
    """Walk to the next room."""
    return way


class Corridor:
    def reset(self, **_):
        self.rooms = itertools.count(1)
        return TimeStep("The first room.", ["on", "back"], goal="Walk to the end.", tools=[walk])

    def step(self, action):
        return TimeStep(f"Room {next(self.rooms)}. " + "Its walls are bare. " * 8, ["on", "back"])


def seconds(action_mode: str, steps: int) -> float:
    tokenizer = shipped_tokenizer("qwen2_5")
    settings = ActingSettings(action_mode, history="transcript", max_episode_steps=steps)
    mode = make_mode(tokenizer, (), settings)
    reply = [*tokenizer.encode(REPLIES[action_mode]), tokenizer.eos_token_id]
    with closing(LocalPool(Corridor)) as pool:
        start = time.process_time()
        played = play(mode.policy(dictated_backend(reply), 1.0), pool, assign_tasks([{}], [0], 1, 0), settings)
        spent = time.process_time() - start
    (episode,) = played.episodes
    assert len(episode.steps) == steps and episode.steps[10].decision.prompt_shortened
    return spent


if __name__ == "__main__":
    for action_mode in REPLIES:
        short = min(seconds(action_mode, 50) for _ in range(REPEATS))
        long = min(seconds(action_mode, 500) for _ in range(REPEATS))
        print(
            f'"{action_mode}": 50 steps take {short:.2f} CPU-seconds and 500 take {long:.2f}: {long / short:.1f} times'
        )

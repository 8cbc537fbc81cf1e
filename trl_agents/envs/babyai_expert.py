"""Privileged information about a BabyAI world for a critic: the expert's action and the whole map."""

from typing import Any

import numpy as np

from trl_agents.envs.babyai_captions import cell_name

# In the order of minigrid's direction numbers.
_DIRECTIONS = ("east", "south", "west", "north")
# The bot replans in a loop that never ends in a few situations. A sound plan needs a few dozen searches at most.
_MAX_SEARCHES = 500


class Bot:
    """minigrid's own bot, which remembers what the agent has seen and replans after the agent's mistakes."""

    def __init__(self, world: Any) -> None:
        self._world = world
        self._bot: Any = None

    def advise(self, last_action: int | None) -> int | None:
        """Return the number of the bot's action, or None if it has no plan. Call this once after each action."""
        try:
            if self._bot is None:
                self._bot = self._new_bot()
                last_action = None
            self._searches = 0
            return int(self._bot.replan(None if last_action is None else self._world.actions(last_action)))
        except Exception:  # It gives up by failing its assertions, among other ways.
            self._bot = None
            return None

    def _new_bot(self) -> Any:
        from minigrid.utils.baby_ai_bot import BabyAIBot

        bot = BabyAIBot(self._world)
        search = bot._breadth_first_search

        def bounded_search(*args: Any, **kwargs: Any) -> Any:
            self._searches += 1
            if self._searches > _MAX_SEARCHES:
                raise TimeoutError
            return search(*args, **kwargs)

        bot._breadth_first_search = bounded_search
        return bot


def describe_world(world: Any) -> str:
    """Describe the map in one line, and the agent's pose in the next."""
    cells = world.grid.encode()
    names = {(x, y): cell_name(cells[x, y]) for x, y in np.ndindex(cells.shape[:2])}
    things = [f"{name} at {place}" for place, name in names.items() if name and name != "wall"]
    rooms = f"The floor spans (1, 1) to ({world.width - 2}, {world.height - 2}); x grows east and y south"
    if world.num_rows * world.num_cols > 1:
        rooms += f"; there is a wall wherever x or y is a multiple of {world.room_size - 1}"
    x, y = map(int, world.agent_pos)
    return (
        f"{rooms}. Objects: {', '.join(things) or 'none'}.\n"
        f"The agent is at ({x}, {y}), facing {_DIRECTIONS[world.agent_dir]}."
    )

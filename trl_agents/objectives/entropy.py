"""The entropy bonus's coefficient. It follows TRL's rule and state file, which TRL implements inside its own loss."""

import json
import math
from pathlib import Path
from typing import Any

from trl_agents._utils.files import write_json

_FILE = "entropy_ctrl_state.json"


class EntropyController:
    """Holds the coefficient of the entropy bonus.

    With `use_adaptive_entropy`, it rises while the entropy is at or below its target, and falls otherwise.
    """

    def __init__(self, args: Any, checkpoint: Path | None = None) -> None:
        self._args = args
        self._coefficient = args.entropy_coef
        self._last_entropy = math.inf
        # The largest range of returns within a rollout so far. It is 0 until a range exceeds the limit.
        self._spread = 0.0
        if checkpoint and (checkpoint / _FILE).exists():
            state = json.loads((checkpoint / _FILE).read_bytes())
            self._coefficient = state["entropy_coef"]
            self._last_entropy = state["last_world_entropy"]
            self._spread = state.get("spread", 0.0)

    @property
    def weight(self) -> float:
        """The coefficient for the next update. An adaptive bonus is 0 while the entropy is above its target."""
        if not self._args.use_adaptive_entropy:
            return self._args.entropy_coef
        return self._coefficient if self._last_entropy <= self._args.entropy_target else 0.0

    @property
    def limit(self) -> float:
        """The largest weight that the controller may reach."""
        if self._args.is_given("entropy_coef_max"):
            return self._args.entropy_coef_max
        return max(self._args.entropy_coef_max, self._spread)

    def update(self, entropy: float) -> dict[str, float]:
        """Adapt the coefficient to an update's entropy, and return a metric with the value that the update used."""
        args = self._args
        used = self.weight
        step = args.entropy_coef_delta
        if self.limit > args.entropy_coef_max and not args.is_given("entropy_coef_delta"):
            step *= self.limit / args.entropy_coef_max
        self._last_entropy = entropy
        if entropy <= args.entropy_target:
            self._coefficient = min(self._coefficient + step, self.limit)
        else:
            self._coefficient = max(self._coefficient - step, args.entropy_coef_min)
        return {"entropy_coef": used} if args.use_adaptive_entropy else {}

    def grow_to(self, spread: float) -> None:
        """Scale the settings that the user left unset to the `spread` of the returns.

        The bonus competes with the advantages, so it has to grow with them.
        """
        args = self._args
        if not args.use_adaptive_entropy or args.is_given("entropy_coef_max") or spread <= self.limit:
            return
        if not args.is_given("entropy_coef"):
            self._coefficient *= spread / self.limit
        self._spread = spread

    def save(self, checkpoint: Path) -> None:
        if self._args.use_adaptive_entropy:
            state = {
                "entropy_coef": self._coefficient,
                "last_world_entropy": self._last_entropy,
                "spread": self._spread,
            }
            write_json(checkpoint / _FILE, state)

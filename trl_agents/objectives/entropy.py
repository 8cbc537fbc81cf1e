"""The weight of the entropy bonus. The rule and the file are TRL's, whose code for them lies inside its own loss."""

import json
import math
from pathlib import Path
from typing import Any

from trl_agents._utils.files import write_json

_FILE = "entropy_ctrl_state.json"


class EntropyController:
    """With `use_adaptive_entropy`, the weight rises while the entropy is at or below its target, and falls above."""

    def __init__(self, args: Any, checkpoint: Path | None = None) -> None:
        self._args = args
        self._coefficient = args.entropy_coef
        self._last_entropy = math.inf
        # The largest difference between two returns of a rollout so far, once that has raised the limit.
        self._spread = 0.0
        if checkpoint and (checkpoint / _FILE).exists():
            state = json.loads((checkpoint / _FILE).read_bytes())
            self._coefficient = state["entropy_coef"]
            self._last_entropy = state["last_world_entropy"]
            self._spread = state.get("spread", 0.0)

    @property
    def weight(self) -> float:
        """There is no bonus while the entropy is above its target."""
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
        """Take in an update's entropy, and return the weight that the update had, to be logged."""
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
        """The bonus competes with advantages, so the unset figures grow with the `spread` of the returns."""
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

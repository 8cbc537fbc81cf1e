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
        self._args, self._coefficient, self._last_entropy = args, args.entropy_coef, math.inf
        if checkpoint and (checkpoint / _FILE).exists():
            state = json.loads((checkpoint / _FILE).read_bytes())
            self._coefficient, self._last_entropy = state["entropy_coef"], state["last_world_entropy"]

    @property
    def weight(self) -> float:
        """There is no bonus while the entropy is above its target."""
        if not self._args.use_adaptive_entropy:
            return self._args.entropy_coef
        return self._coefficient if self._last_entropy <= self._args.entropy_target else 0.0

    @property
    def limit(self) -> float:
        """The largest weight that the controller may reach."""
        return self._args.entropy_coef_max

    def update(self, entropy: float) -> dict[str, float]:
        """Take in an update's entropy, and return the weight that the update had, to be logged."""
        args, used, self._last_entropy = self._args, self.weight, entropy
        if entropy <= args.entropy_target:
            self._coefficient = min(self._coefficient + args.entropy_coef_delta, args.entropy_coef_max)
        else:
            self._coefficient = max(self._coefficient - args.entropy_coef_delta, args.entropy_coef_min)
        return {"entropy_coef": used} if args.use_adaptive_entropy else {}

    def grow_to(self, spread: float) -> None:
        """The bonus competes with advantages, so the unset figures grow with the `spread` of the returns."""
        args = self._args
        if args.use_adaptive_entropy and args.left_unset("entropy_coef_max") and spread > args.entropy_coef_max:
            factor = spread / args.entropy_coef_max
            args.choose(entropy_coef_max=spread, entropy_coef_delta=args.entropy_coef_delta * factor)
            self._coefficient *= factor if args.left_unset("entropy_coef") else 1

    def save(self, checkpoint: Path) -> None:
        if self._args.use_adaptive_entropy:
            state = {"entropy_coef": self._coefficient, "last_world_entropy": self._last_entropy}
            write_json(checkpoint / _FILE, state)

"""What a credit method is given, and what it returns."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from numbers import Real
from typing import Any

from numpy.typing import ArrayLike

from trl_agents._utils.checks import check_choice, check_range
from trl_agents._utils.hashing import concealed
from trl_agents.episodes import Episode


@dataclass(frozen=True)
class CreditSettings:
    """The settings that a credit method receives as its second argument. A method may ignore any of them.

    Attributes:
        method: The method's name.
        gamma: The discount.
        gae_lambda: Lambda of generalised advantage estimation.
        dca_weight: SHADOW's extra weight for states that were reached by the same history.
        separate_states: Whether SHADOW keeps look-alike states apart when they behave differently.
        scale_rewards: "group" to divide advantages by their standard deviation, or "none".
        step_advantage_weight: The factor that the caller applies to the step term.
        format_penalty: The penalty that the caller subtracts from the advantage of a malformed reply.
        state_matching: With "learned", states come with a `state_key` that leaves out their noise. "exact" adds none.
        options: The method's own settings, from `credit_options`.
    """

    method: str = "shadow"
    gamma: float = 0.95
    gae_lambda: float = 0.5
    dca_weight: float = 6.0
    separate_states: bool = True
    scale_rewards: str = "none"
    step_advantage_weight: float = 1.0
    format_penalty: float = 0.1
    options: Mapping[str, Any] = field(default_factory=dict, hash=False, repr=False)
    state_matching: str = "exact"

    def __post_init__(self) -> None:
        check_choice("scale_rewards", self.scale_rewards, ("none", "group"))
        check_choice("state_matching", self.state_matching, ("exact", "learned"))
        check_choice("separate_states", self.separate_states, (True, False))
        for name in ("gamma", "gae_lambda"):
            check_range(name, getattr(self, name), 0, 1)
        for name in ("dca_weight", "step_advantage_weight", "format_penalty"):
            check_range(name, getattr(self, name))

    def to_dict(self) -> dict[str, Any]:
        """Return the settings as they are stored with rollouts.

        Numeric options, which include those of all built-in methods, are stored as they are. Any other option may be
        a secret, so only its checksum is stored, under "withheld_options".
        """
        stored = {name: value for name, value in vars(self).items() if name != "options"}
        if self.state_matching == "exact":
            del stored["state_matching"]
        numbers = {name: value for name, value in self.options.items() if isinstance(value, Real | None)}
        withheld = {name: concealed(value) for name, value in self.options.items() if name not in numbers}
        if numbers:
            stored["options"] = numbers
        if withheld:
            stored["withheld_options"] = withheld
        return stored


@dataclass(frozen=True)
class Credit:
    """A group's credit. Each array has one number for each step, episode after episode.

    A step's advantage is `episode_advantage + step_advantage_weight * step_advantage`, minus the format penalty.

    Attributes:
        value: The method's estimate of each state's value. It is stored and shown, and not trained on.
        step_advantage: The term that differs between the steps of an episode.
        episode_advantage: The term that all steps of an episode share.
        counts: Metrics that are summed over a rollout's groups, and logged as `credit/<name>`.
    """

    value: ArrayLike
    step_advantage: ArrayLike
    episode_advantage: ArrayLike
    counts: Mapping[str, float] = field(default_factory=dict)


# Called with one group's episodes, the settings, and any options that it has parameters for.
CreditMethod = Callable[[Sequence[Episode], CreditSettings], Credit | ArrayLike]

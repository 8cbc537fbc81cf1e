"""The base class of the action modes."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass
from typing import Any, ClassVar, NamedTuple

from torch import Tensor

from trl_agents.episodes import Decision, Response, Situation
from trl_agents.models.scoring import Scores
from trl_agents.policy.chat import ChatFormat
from trl_agents.policy.parsing import ActionParser
from trl_agents.policy.prompts import Prompt, Prompter
from trl_agents.policy.protocol import Policy
from trl_agents.policy.settings import ActingSettings

# The responses of a forward pass, grouped by query. Each group comes with its query's scores.
Groups = Sequence[tuple[Sequence[Response], Scores]]


class Units(NamedTuple):
    """Tensors with one value per loss unit. `entropies` is None if they cost extra and were not requested."""

    logps: Tensor
    old_logps: Tensor
    entropies: Tensor | None
    weights: Tensor


@dataclass
class Mode(ABC):
    """Makes a policy from a back end. A loss unit is a token if `by_token`, and otherwise a step."""

    by_token: ClassVar[bool]

    settings: ActingSettings
    prompter: Prompter
    parser: ActionParser

    @property
    def chat(self) -> ChatFormat:
        return self.prompter.chat

    def token_temperature(self, temperature: float) -> float:
        """Return what each token's logits are divided by."""
        return temperature if self.by_token else 1.0

    def count_units(self, response: Response) -> int:
        return len(response.query.replies[0]) if self.by_token else 1

    def is_forced(self, response: Response) -> bool:
        """Return whether the response was the only choice, so that its log-prob has no gradient."""
        return not self.by_token and len(response.query.replies) == 1

    def evaluation_policy(self, backend: Any) -> AbstractContextManager[Policy]:
        return self.policy(backend, self.settings.eval_temperature, self.settings.top_p, self.settings.top_k)

    @abstractmethod
    def policy(
        self, backend: Any, temperature: float, top_p: float = 1.0, top_k: int = 0
    ) -> AbstractContextManager[Policy]:
        """Return a context manager that yields the policy."""

    @abstractmethod
    def units(self, groups: Groups, temperature: float) -> Units:
        """Return the loss units of the responses, concatenated."""

    @abstractmethod
    def kl(
        self, units: Units, groups: Groups, references: Sequence[Scores], temperature: float, corrected: bool
    ) -> Tensor:
        """Return each unit's KL to the reference. `corrected` weighs an estimate by the importance ratio."""

    @abstractmethod
    def demonstration(
        self, situation: Situation, prompt: Prompt, shown: Decision, reply_template: str
    ) -> Response | None:
        """Return the response that takes the shown action, or None if the policy could not take it."""

"""The requests that a critic receives, and the validation of its answers."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

from trl_agents._utils.hashing import derive_seed
from trl_agents._utils.texts import MOST_CHARACTERS, storable
from trl_agents.episodes import Episode, Images, Step

SCOPES = ("all", "failed_episodes", "failed_groups")


@dataclass(frozen=True)
class CriticRequest:
    """A request for feedback on the first of `steps`.

    Attributes:
        goal: The task in words.
        steps: The episode from that step on. Each step has `observation`, `actions`, `action`, `reward`,
            `next_observation`, and the `privileged` text and `expert_action` of its state, if there are any.
        success: Whether the episode solved its task, or None if nothing measured that.
        rules: The environment's standing instructions.
        seed: The seed for any random draw, so that a run is reproducible.
        goal_images: The goal's images. A step has its own as `images` and `next_images`.
    """

    goal: str
    steps: Sequence[Step]
    success: bool | None
    rules: str = ""
    seed: int = 0
    goal_images: Images = ()

    @property
    def privileged(self) -> str | None:
        """The environment's description of the state beyond what the policy saw."""
        return self.steps[0].privileged


# A critic returns one feedback string or None for each request. It may have two attributes: `uses_expert` marks
# the results of a critic that relies on an expert, and `last_problem` says why it last had no feedback.
Critic = Callable[[list[CriticRequest]], Sequence[str | None]]


def requests_for(episodes: Sequence[Episode], seed: int) -> list[CriticRequest]:
    """Return one request for each step, episode after episode."""
    return [
        CriticRequest(
            goal=episode.goal,
            steps=episode.steps[t:],
            success=episode.success,
            rules=episode.rules,
            seed=derive_seed(seed, "critic", episode.group, episode.index, t),
            goal_images=episode.goal_images,
        )
        for episode in episodes
        for t in range(len(episode.steps))
    ]


def steps_to_ask_about(
    episodes: Sequence[Episode], requests: Sequence[CriticRequest], scope: str, budget: int | None
) -> list[int]:
    """Return the indices of the `requests` that are in the scope, randomly subsampled to at most `budget`."""
    solved = {episode.group for episode in episodes if episode.success}
    in_scope = [
        {"all": True, "failed_episodes": not episode.success, "failed_groups": episode.group not in solved}[scope]
        for episode in episodes
        for _ in episode.steps
    ]
    places = [place for place, wanted in enumerate(in_scope) if wanted]
    # Sort by a hash of the seed, because the critic may use the seed's own first random draw.
    return sorted(sorted(places, key=lambda place: derive_seed(requests[place].seed))[:budget])


def ask(critic: Critic, requests: Sequence[CriticRequest]) -> list[str | None]:
    """Call a critic and check its answer. Blank feedback counts as none."""
    answers = critic(list(requests)) if requests else []
    if isinstance(answers, str) or not isinstance(answers, Sequence) or len(answers) != len(requests):
        raise ValueError(
            f"The critic answered {len(requests)} requests with {answers!r:.80}. Return a list with one string, or "
            "None, for each."
        )
    for answer in answers:
        if not isinstance(answer, str | None):
            raise ValueError(f"The critic gave the feedback {answer!r:.80}. It must be a string or None.")
        if len(answer or "") > MOST_CHARACTERS:
            raise ValueError(f"The critic gave a feedback of more than {MOST_CHARACTERS:,} characters, the limit.")
    return [storable(answer or "").strip() or None for answer in answers]

"""The vocabulary: what environments, policies, credit and trainers hand to each other."""

import json
from collections.abc import Mapping, Sequence
from dataclasses import KW_ONLY, dataclass, field, replace
from functools import cached_property
from typing import Any, Literal, NamedTuple

TokenIds = tuple[int, ...]
Messages = Sequence[Mapping[str, Any]]
# JSON schemas, as `apply_chat_template` takes them.
Tools = Sequence[Mapping[str, Any]]
Ending = Literal["success", "failure", "finished", "step_limit", "truncated"]


@dataclass(frozen=True)
class TimeStep:
    """What an environment returns from `reset` and `step`.

    Attributes:
        observation: What the agent sees now.
        actions: The admissible actions.
        reward: The reward for the action that led here.
        terminated: The episode reached a final state.
        truncated: The environment cut the episode off.
        success: The task is solved. If an environment never sets it, success is unknown.
        score: The benchmark's own graded score, if it has one.
        goal: The task in words. Set by `reset`.
        rules: The environment's standing instructions. Set by `reset`.
        free_form: Actions outside `actions` are accepted too.
        state_key: Compared in place of a noisy observation when states are grouped.
        privileged: Text for a critic. The policy never sees it.
        expert_action: What an expert would do here, for a critic. The policy never sees it.
        tools: For `action_mode="tool"`: functions, or their JSON schemas. Set by `reset`.
    """

    observation: str
    actions: Sequence[str] = ()
    reward: float = 0.0
    terminated: bool = False
    truncated: bool = False
    success: bool | None = None
    score: float | None = None
    goal: str = ""
    _: KW_ONLY
    rules: str = ""
    free_form: bool = False
    state_key: str | None = None
    privileged: str | None = None
    expert_action: str | None = None
    tools: Sequence[Any] = field(default=(), hash=False)


class Turn(NamedTuple):
    """An earlier step, as a chat has it: the state, and the reply with its sampled `tokens`, if those are known."""

    observation: str
    actions: tuple[str, ...]
    free_form: bool
    action: str
    reply: str
    remark: str = ""
    tokens: TokenIds | None = None

    @classmethod
    def of(cls, state: "TimeStep | Step", decision: "Decision") -> "Turn":
        tokens = response.query.replies[response.chosen] if (response := decision.response) else None
        reply = decision.action, decision.completion, decision.remark
        return cls(state.observation, tuple(state.actions), state.free_form, *reply, tokens)


@dataclass(frozen=True)
class Situation:
    """All that the policy may know at one step. A prompt builder turns it into a prompt.

    Attributes:
        goal, rules: As `reset` gave them.
        observation, actions, free_form: Of the present `TimeStep`.
        history: Earlier (observation, action) pairs, oldest first. The action is "" where a reply had none.
        action_mode: "generate", "choose" or "tool", which ask for different replies.
        replies: The model's whole reply at each step of `history`.
        tools: Their JSON schemas, in "tool".
        is_chat: The prompt is to have a turn for each step, as in "tool" and with `history="transcript"`.
        turns: If so, the steps of `history` in full.
    """

    goal: str
    observation: str
    actions: tuple[str, ...] = ()
    rules: str = ""
    history: tuple[tuple[str, str], ...] = ()
    free_form: bool = False
    action_mode: str = "generate"
    replies: tuple[str, ...] = ()
    tools: Tools = field(default=(), hash=False)
    is_chat: bool = False
    turns: tuple[Turn, ...] = ()

    @classmethod
    def of(
        cls,
        first: TimeStep,
        now: TimeStep,
        past: Sequence[Turn],
        history_length: int,
        action_mode: str,
        history: str = "window",
    ) -> "Situation":
        """In an episode that began with `first`, and has come to `now` by way of `past`."""
        recent = tuple(past if history == "transcript" else past[max(len(past) - history_length, 0) :])
        is_chat = history == "transcript" or action_mode == "tool"
        return cls(
            goal=first.goal,
            observation=now.observation,
            actions=tuple(now.actions),
            rules=first.rules,
            history=tuple((turn.observation, turn.action) for turn in recent),
            free_form=now.free_form,
            action_mode=action_mode,
            replies=tuple(turn.reply for turn in recent),
            tools=first.tools if action_mode == "tool" else (),
            is_chat=is_chat,
            turns=recent if is_chat else (),
        )

    def without_oldest(self, count: int) -> "Situation":
        return replace(self, history=self.history[count:], replies=self.replies[count:], turns=self.turns[count:])


class ParsedAction(NamedTuple):
    """What an `action_parser` found in a reply.

    Attributes:
        action: The action, or "" for none.
        well_formed: Whether the reply kept to the format. If not, the step gets the format penalty.
    """

    action: str
    well_formed: bool = True


@dataclass(frozen=True)
class Query:
    """A prompt and the replies to score after it: the sampled one, or one for each admissible action."""

    prompt: TokenIds
    replies: tuple[TokenIds, ...]


@dataclass(frozen=True)
class Response:
    """What the model sampled, in the token ids that the loss is taken on.

    Attributes:
        chosen: The index of the sampled reply in `query.replies`.
        logps: Log-probabilities at sampling time: of each token in "generate", of each action in "choose".
        sampler_gaps: With vLLM, how far each token's `logps`, which are the trainer's, lie above vLLM's.
        weights: With vLLM, the importance weight of each token.
    """

    query: Query
    chosen: int
    logps: tuple[float, ...]
    sampler_gaps: tuple[float, ...] = ()
    weights: tuple[float, ...] = ()


@dataclass(frozen=True)
class Decision:
    """A policy's answer to one situation.

    Attributes:
        random: A random action was put in the place of the policy's.
        remark: In "tool", what the reply said beside its calls or its answer, with any thought in `<think>` tags.
    """

    action: str
    well_formed: bool = True
    prompt: str = ""
    completion: str = ""
    prompt_shortened: bool = False
    response: Response | None = None
    random: bool = False
    remark: str = ""


@dataclass(frozen=True)
class Step:
    """One transition: what was seen, what was decided and what came of it.

    Attributes:
        observation, actions, free_form, state_key, privileged, expert_action: Of the `TimeStep` in which it was taken.
        decision: The policy's `action`, whether the reply was `well_formed`, and the `prompt` and `completion` texts.
        reward, terminated: Of the `TimeStep` that it led to. The last step's reward includes that of `reward_funcs`.
        environment_reward: If it does, the environment's alone.
        next_observation, next_actions, next_state_key: Of that one too.
        truncated: The environment or `max_episode_steps` cut the episode off here.
        situation: What the policy was shown. It is not stored, and `Episode.situations` makes it again.
        next_known: False where a log does not say what an episode's last step led to.
    """

    observation: str
    actions: tuple[str, ...]
    decision: Decision
    reward: float
    terminated: bool
    truncated: bool
    next_observation: str
    next_actions: tuple[str, ...]
    state_key: str | None = None
    next_state_key: str | None = None
    privileged: str | None = None
    expert_action: str | None = None
    situation: Situation | None = None
    next_known: bool = True
    free_form: bool = False
    environment_reward: float | None = None

    @property
    def own_reward(self) -> float:
        """The environment's reward. Only this may tell states apart, since a judge can be noisy."""
        return self.reward if self.environment_reward is None else self.environment_reward

    @cached_property
    def turn(self) -> Turn:
        """This step as a later prompt shows it."""
        return Turn.of(self, self.decision)

    @property
    def action(self) -> str:
        """The action that was taken, or "" if the reply had none."""
        return self.decision.action


@dataclass(frozen=True)
class Episode:
    """One attempt at a task.

    Attributes:
        group: The episodes of a group had the same task, and are compared with each other.
        index: Which episode of its group it is.
        steps: Its transitions, in order.
        task_id: The task's `task_id`, or else its row number.
        goal, rules: As `reset` gave them.
        success: Whether it solved its task, or None if nothing measured that.
        score: As the last `step` gave it.
        ending: "success", "failure", "finished" (with unknown success), "step_limit" or "truncated". None if a log
            does not say.
        task: The task's row, which `reset` was given.
        tools: The JSON schemas that `reset` gave.
        rewards: What each of `reward_funcs` gave it, by name, before weighting.
        reward_known: False if none of `reward_funcs` scored it. It is then left out of credit and of the mean reward.
        imputed_reward: For the functions that skipped it but scored others of its group, their weighted mean there.
            Credit adds it to the return, so that a missing score is neither a gain nor a loss.
    """

    group: int | str
    index: int | str
    steps: tuple[Step, ...]
    task_id: str = ""
    goal: str = ""
    rules: str = ""
    success: bool | None = None
    score: float | None = None
    ending: Ending | None = None
    task: Mapping[str, Any] = field(default_factory=dict, hash=False)
    tools: Tools = field(default=(), hash=False)
    rewards: Mapping[str, float | None] = field(default_factory=dict, hash=False)
    reward_known: bool = True
    imputed_reward: float = 0.0

    @property
    def final_answer(self) -> str | None:
        """In "tool", the last reply if that had no call. Otherwise None."""
        action = self.steps[-1].action
        try:
            return json.loads(action)["answer"] if action.startswith('{"answer"') else None
        except ValueError:
            return None

    @property
    def observations(self) -> list[str]:
        """Of each step, and the one after the last."""
        return [*(step.observation for step in self.steps), self.steps[-1].next_observation]

    @property
    def total_reward(self) -> float:
        """The sum of the steps' rewards."""
        return sum(step.reward for step in self.steps)

    def with_success(self, success: bool | None) -> "Episode":
        """Return a copy with this `success`, and the `ending` that goes with it."""
        ending = terminal_ending(success) if self.steps[-1].terminated else self.ending
        return replace(self, success=success, ending=ending)

    def with_state_keys(self, keys: Sequence[str]) -> "Episode":
        """Return a copy with a key for each state and for the one after the last step. A state's own key stays."""
        steps = [
            replace(step, state_key=step.state_key or key, next_state_key=step.next_state_key or next_key)
            for step, key, next_key in zip(self.steps, keys, keys[1:], strict=False)
        ]
        return replace(self, steps=tuple(steps))

    def with_imputed_reward(self) -> "Episode":
        """Return the episode as credit sees it, with `imputed_reward` added to the reward of its last step."""
        if not self.imputed_reward:
            return self
        last = self.steps[-1]
        last = replace(last, reward=last.reward + self.imputed_reward, environment_reward=last.own_reward)
        return replace(self, steps=(*self.steps[:-1], last), imputed_reward=0.0)

    def situations(self, history_length: int, action_mode: str, history: str = "window") -> list[Situation]:
        """Return what a policy with this `history_length`, `action_mode` and `history` is shown at each step."""
        first, past = TimeStep("", goal=self.goal, rules=self.rules, tools=self.tools), [s.turn for s in self.steps]
        states = (TimeStep(step.observation, step.actions, free_form=step.free_form) for step in self.steps)
        return [Situation.of(first, s, past[:t], history_length, action_mode, history) for t, s in enumerate(states)]


def terminal_ending(success: bool | None) -> Ending:
    if success is None:
        return "finished"
    return "success" if success else "failure"


def comparable(episodes: Sequence[Episode]) -> list[Episode]:
    """Return the episodes that baselines are made of: those with a known reward, as credit sees them."""
    return [episode.with_imputed_reward() for episode in episodes if episode.reward_known]


def is_rewarded(episodes: Sequence[Episode]) -> bool:
    return any(episode.success or any(step.reward > 0 for step in episode.steps) for episode in episodes)

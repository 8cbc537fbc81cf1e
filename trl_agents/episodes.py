"""The data types that environments, policies, credit assignment and trainers pass to each other.

An environment returns a `TimeStep`. The policy is shown a `Situation` and answers with a `Decision`. Together with the
next `TimeStep` they make a `Step`, and the steps of one attempt at a task are an `Episode`.
"""

import json
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import KW_ONLY, dataclass, field, replace
from functools import cached_property
from typing import Any, Literal, NamedTuple

TokenIds = tuple[int, ...]
Messages = Sequence[Mapping[str, Any]]
# JSON schemas, as `apply_chat_template` takes them.
Tools = Sequence[Mapping[str, Any]]
Ending = Literal["success", "failure", "finished", "step_limit", "truncated"]
ChatSource = Literal["prompt_style", "prompt_builder", "outside"]
NO_PARENT = -1


@dataclass(frozen=True)
class EncodedImage:
    """An image as the bytes of a PNG or JPEG file.

    Attributes:
        id: A hash of the pixels. Images are compared by this alone.
        size: The width and height.
        data: The file's bytes. Empty if only the id was loaded.
    """

    id: str
    size: tuple[int, int] = field(default=(0, 0), compare=False)
    data: bytes = field(default=b"", compare=False, repr=False)

    @property
    def mark(self) -> str:
        """The placeholder text that marks the image's position in a prompt."""
        return f"<image:{self.id}>"


Images = tuple[EncodedImage, ...]


def with_marks(text: str, images: Sequence[EncodedImage]) -> str:
    """Return `text` with a mark appended for each image that it does not mention yet."""
    if not images:
        return text
    return text + "".join(image.mark for image in images if image.mark not in text)


class ImageToken(int):
    """Stands in for the model's image placeholder in a prompt's token ids.

    The value is negative and derived from the image's hash. Prompts with different images therefore have different
    token ids, so prefix trees, caches and sample deduplication never confuse them.

    Attributes:
        placeholder: The token id that the model reads.
        count: How many placeholders the image takes.
    """

    image: EncodedImage
    placeholder: int
    count: int

    def __new__(cls, image: EncodedImage, placeholder: int, count: int) -> "ImageToken":
        token = super().__new__(cls, -1 - int(image.id, 16) // 4)
        token.image = image
        token.placeholder = placeholder
        token.count = count
        return token

    def __reduce__(self) -> tuple[type, tuple[EncodedImage, int, int]]:
        return ImageToken, (self.image, self.placeholder, self.count)

    def __deepcopy__(self, _: object) -> "ImageToken":
        return self


def plain_ids(tokens: Sequence[int]) -> list[int]:
    """Return the token ids with each `ImageToken` replaced by the model's own placeholder id."""
    return [token.placeholder if isinstance(token, ImageToken) else token for token in tokens]


def image_tokens(tokens: Sequence[int]) -> list[ImageToken]:
    """Return one `ImageToken` for each image in the sequence, in order."""
    if min(tokens, default=0) >= 0:
        return []
    placeholders = [token for token in tokens if isinstance(token, ImageToken)]
    found = []
    place = 0
    while place < len(placeholders):
        found.append(placeholders[place])
        place += placeholders[place].count
    return found


@dataclass(frozen=True)
class TimeStep:
    """What an environment returns from `reset` and `step`.

    Each text, and all actions together, may have at most 1,000,000 characters, and there may be at most 10,000
    actions. A repeated action counts once.

    Attributes:
        observation: What the agent sees now.
        actions: The admissible actions.
        reward: The reward for the action that led here.
        terminated: The episode reached a final state.
        truncated: The environment cut the episode off.
        success: The task is solved. If an environment never sets it, success is unknown.
        score: The benchmark's own graded score, if it has one.
        goal: The task in words. Set by `reset`.
        rules: The environment's standing instructions. They hold until a later step gives others.
        free_form: Actions outside `actions` are accepted too.
        state_key: Compared in place of a noisy observation when states are grouped.
        privileged: Text for a critic. The policy never sees it.
        expert_action: What an expert would do here, for a critic. The policy never sees it.
        tools: For `action_mode="tool"`: functions, or their JSON schemas. They hold until a later step gives others.
        messages: For `action_mode="tool"`: chat messages that the model sees instead of the observation, and after
            `reset` instead of the goal too. States are still compared by the observation.
        images: PIL images or uint8 arrays that are shown with the observation. They are part of the state.
        goal_images: Images that belong to the goal, and so stay in view. Set by `reset`.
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
    tools: Sequence[Any] | None = field(default=None, hash=False)
    messages: Messages = field(default=(), hash=False)
    images: Sequence[Any] = field(default=(), hash=False)
    goal_images: Sequence[Any] = field(default=(), hash=False)

    def updated_by(self, later: "TimeStep") -> "TimeStep":
        """Return the episode's first time step, updated with any new rules and tools of a `later` one."""
        first = self
        if later.rules and later.rules != first.rules:
            messages = tuple(message for message in first.messages if message["role"] not in ("system", "developer"))
            first = replace(first, rules=later.rules, messages=messages)
        if later.tools is not None and later.tools != first.tools:
            first = replace(first, tools=later.tools)
        return first


class Chat(NamedTuple):
    """The messages and tools that a model was given at one step, before any chat template.

    Attributes:
        source: What built the chat. "outside" is a log or another program, whose chats are imitated unchanged.
    """

    messages: Messages
    tools: Tools
    source: ChatSource


@dataclass(frozen=True)
class Call:
    """One API request from an outside agent (see `Harness`). The model gets its `messages` and `tools` unchanged.

    Attributes:
        max_tokens, stop: The agent's token limit and stop strings for the reply.
        required_tools: If there are any, the reply must call one of them.
        allows_several_calls: One reply may call several tools.
    """

    messages: Messages
    tools: Tools = ()
    max_tokens: int | None = None
    stop: tuple[str, ...] = ()
    required_tools: tuple[str, ...] = ()
    allows_several_calls: bool = True


class Turn(NamedTuple):
    """An earlier step as a chat turn: the state, the reply, and the reply's sampled `tokens` if they are known."""

    observation: str
    actions: tuple[str, ...]
    free_form: bool
    action: str
    reply: str
    remark: str = ""
    tokens: TokenIds | None = None
    messages: Messages = ()
    message: Mapping[str, Any] | None = None
    is_from_outside: bool = False
    images: Images = ()

    @classmethod
    def of(cls, state: "TimeStep | Step", decision: "Decision") -> "Turn":
        response = decision.response
        return cls(
            observation=with_marks(state.observation, state.images),
            actions=tuple(state.actions),
            free_form=state.free_form,
            action=decision.action,
            reply=decision.completion,
            remark=decision.remark,
            tokens=response.query.replies[response.chosen] if response else None,
            messages=state.messages,
            message=decision.message,
            is_from_outside=decision.is_from_outside,
            images=tuple(state.images),
        )


@dataclass(frozen=True)
class Situation:
    """All that the policy may know at one step. A prompt builder turns it into a prompt.

    Attributes:
        goal: The task in words, from `reset`.
        rules: The environment's current standing instructions.
        observation, actions, free_form, messages: Copied from the current `TimeStep`.
        history: Earlier (observation, action) pairs, oldest first. The action is "" where a reply had none.
        action_mode: "generate", "choose" or "tool", which ask for different replies.
        replies: The model's whole reply at each step of `history`.
        tools: The tools' JSON schemas, in "tool" mode.
        is_chat: Whether the prompt has a chat turn for each step, as in "tool" mode or with `history="transcript"`.
        turns: The steps of `history` in full, if `is_chat` is set.
        opening: The `messages` that `reset` gave.
        step: How many steps came before. Situations that differ only in this are equal.
        call: An outside agent's request, which is the whole prompt.
        images: The current `TimeStep`'s images. In `goal`, `observation` and `history`, each image is a mark in the
            text, and a mark in the prompt is replaced by its image.
        earlier_images: The images of the goal and of `history`.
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
    turns: tuple[Turn, ...] = field(default=(), hash=False)
    messages: Messages = field(default=(), hash=False)
    opening: Messages = field(default=(), hash=False)
    step: int = field(default=0, compare=False)
    call: Call | None = field(default=None, hash=False)
    images: Images = ()
    earlier_images: Images = ()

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
        """Build the situation at the time step `now`, after the turns in `past`.

        `first` is the episode's first time step, with all later rules and tools applied by `updated_by`.
        """
        recent = tuple(past if history == "transcript" else past[max(len(past) - history_length, 0) :])
        is_chat = history == "transcript" or action_mode == "tool"
        return cls(
            goal=with_marks(first.goal, first.goal_images),
            observation=with_marks(now.observation, now.images),
            actions=tuple(now.actions),
            rules=first.rules,
            history=tuple((turn.observation, turn.action) for turn in recent),
            free_form=now.free_form,
            action_mode=action_mode,
            replies=tuple(turn.reply for turn in recent),
            tools=(first.tools or ()) if action_mode == "tool" else (),
            is_chat=is_chat,
            turns=recent if is_chat else (),
            messages=now.messages,
            opening=first.messages,
            step=len(past),
            images=tuple(now.images),
            earlier_images=(*first.goal_images, *(image for turn in recent for image in turn.images)),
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
    """A sampled reply, as the token ids that the loss is computed on.

    Attributes:
        chosen: The index of the sampled reply in `query.replies`.
        logps: Log-probabilities at sampling time: of each token in "generate", of each action in "choose".
        sampler_gaps: With vLLM, each token's log-prob under the trainer (`logps`) minus its log-prob under vLLM.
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
        random: A random action replaced the policy's.
        remark: The reply's text apart from its tool calls or answer, for rollouts stored without `message`.
        chat: The `messages` and `tools` that the model was given. None for an expert's or a random action.
        message: In "tool" and in a logged chat, the reply with its `content`, its `tool_calls` and its reasoning.
        cut_off: The reply to an outside agent's call hit a token limit.
        refusal: The error with which an endpoint rejected an outside agent's call.
    """

    action: str
    well_formed: bool = True
    prompt: str = ""
    completion: str = ""
    prompt_shortened: bool = False
    response: Response | None = None
    random: bool = False
    remark: str = ""
    chat: Chat | None = field(default=None, hash=False)
    message: Mapping[str, Any] | None = field(default=None, hash=False)
    cut_off: bool = field(default=False, compare=False)
    refusal: str = ""

    @property
    def completion_message(self) -> Mapping[str, Any]:
        """The message that the model wrote, in any mode."""
        return self.message or {"role": "assistant", "content": self.completion}

    @property
    def is_from_outside(self) -> bool:
        """Whether the prompt came from a log or another program."""
        return self.chat is not None and self.chat.source == "outside"


@dataclass(frozen=True)
class Step:
    """One transition: the state, the policy's decision, the reward and the next state.

    Attributes:
        observation, actions, free_form, state_key, privileged, expert_action: From the `TimeStep` before the action.
        messages, images: Also from the `TimeStep` before the action.
        rules, tools: The rules and tools that applied at this step.
        decision: The policy's `action`, whether the reply was `well_formed`, the `prompt` and `completion` texts,
            the `chat` that the model was given, and its `completion_message`.
        reward, terminated: From the `TimeStep` after the action. The last step's reward includes `reward_funcs`.
        environment_reward: The environment's part of `reward`, if that includes `reward_funcs`.
        next_observation, next_actions, next_state_key, next_messages, next_images: From the `TimeStep` after the
            action.
        truncated: The environment or `max_episode_steps` cut the episode off here.
        situation: What the policy was shown. It is not stored, but `Episode.situations` rebuilds it.
        next_known: False where a log does not say what an episode's last step led to.
        parent: In an outside agent's episode, the index of the step that this call follows from, or `NO_PARENT`.
            It is None if the parent is the previous step.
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
    rules: str = ""
    tools: Tools = field(default=(), hash=False)
    messages: Messages = field(default=(), hash=False)
    next_messages: Messages = field(default=(), hash=False)
    parent: int | None = None
    images: Images = ()
    next_images: Images = ()

    @property
    def state(self) -> str:
        """The text that states are compared by: `state_key`, or else the observation with its images' marks."""
        return with_marks(self.observation, self.images) if self.state_key is None else self.state_key

    @property
    def next_state(self) -> str:
        """The text that the next state is compared by, as in `state`."""
        key = self.next_state_key
        return with_marks(self.next_observation, self.next_images) if key is None else key

    @property
    def own_reward(self) -> float:
        """The environment's reward alone. States are compared by this, since reward functions can be noisy."""
        return self.reward if self.environment_reward is None else self.environment_reward

    @cached_property
    def turn(self) -> Turn:
        """This step as a later prompt shows it."""
        return Turn.of(self, self.decision)

    @property
    def returned_answer(self) -> str | None:
        """The text that an outside agent returned after this step, if it ended here and returned one."""
        is_answer = self.terminated and [message["role"] for message in self.next_messages] == ["assistant"]
        return self.next_messages[0]["content"] if is_answer and self.decision.is_from_outside else None

    @property
    def action(self) -> str:
        """The action that was taken, or "" if the reply had none."""
        return self.decision.action


@dataclass(frozen=True)
class Episode:
    """One attempt at a task.

    Attributes:
        group: The episodes of a group had the same task, and are compared with each other.
        index: The episode's position in its group.
        steps: Its transitions, in order.
        task_id: The task's `task_id`, or else its row number.
        goal, rules, goal_images: The values that `reset` returned.
        success: Whether it solved its task, or None if nothing measured that.
        score: The benchmark's graded score, from the last step.
        ending: "success", "failure", "finished" (with unknown success), "step_limit" or "truncated". None if a log
            does not say.
        task: The task's row, which `reset` was given.
        tools: The JSON schemas that `reset` gave.
        rewards: The unweighted reward from each of `reward_funcs`, by name.
        reward_known: False if none of `reward_funcs` scored it. It is then left out of credit and of the mean reward.
        imputed_reward: The weighted group mean of each reward function that skipped this episode but scored others in
            its group, summed over those functions. Credit assignment adds it to the return, so that a missing score is
            neither a gain nor a loss.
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
    goal_images: Images = ()

    @property
    def final_answer(self) -> str | None:
        """In "tool" mode, the outside agent's returned text, or else a last reply without a tool call, or None."""
        if self.steps[-1].returned_answer is not None:
            return self.steps[-1].returned_answer
        action = self.steps[-1].action
        try:
            return json.loads(action)["answer"] if action.startswith('{"answer"') else None
        except ValueError:
            return None

    @property
    def observations(self) -> list[str]:
        """The observation of each step, followed by the final observation."""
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
        """Return a copy with `keys` as the state keys, one for each of `observations`.

        A key that the environment set is kept. Images remain part of the state.
        """
        steps = [
            replace(
                step,
                state_key=step.state_key or with_marks(key, step.images),
                next_state_key=step.next_state_key or with_marks(next_key, step.next_images),
            )
            for step, key, next_key in zip(self.steps, keys, keys[1:], strict=False)
        ]
        return replace(self, steps=tuple(steps))

    def with_imputed_reward(self) -> "Episode":
        """Return a copy for credit assignment, with `imputed_reward` added to the last step's reward."""
        if not self.imputed_reward:
            return self
        last = self.steps[-1]
        last = replace(last, reward=last.reward + self.imputed_reward, environment_reward=last.own_reward)
        return replace(self, steps=(*self.steps[:-1], last), imputed_reward=0.0)

    def situations(self, history_length: int, action_mode: str, history: str = "window") -> list[Situation]:
        """Return what a policy with this `history_length`, `action_mode` and `history` is shown at each step."""
        if action_mode == "tool" and all(step.decision.is_from_outside for step in self.steps):
            return list(self._outside_situations(history_length, history))
        first = TimeStep("", goal=self.goal, rules=self.rules, tools=self.tools, messages=self.steps[0].messages)
        first = replace(first, goal_images=self.goal_images)
        past: list[Turn] = []
        situations = []
        for step in self.steps:
            now = TimeStep(
                step.observation, step.actions, free_form=step.free_form, messages=step.messages, images=step.images
            )
            first = first.updated_by(replace(now, rules=step.rules, tools=step.tools))
            situations.append(Situation.of(first, now, past, history_length, action_mode, history))
            past.append(step.turn)
        return situations

    def _outside_situations(self, history_length: int, history: str) -> Iterator[Situation]:
        """Yield each step's situation from its logged chat.

        The history restarts if a chat does not extend the last.
        """
        past: list[Turn] = []
        so_far: Messages = ()
        for step in self.steps:
            assert step.decision.chat is not None
            given, tools, _ = step.decision.chat
            if not so_far or tuple(given[: len(so_far)]) != so_far:
                opening = given
                past = []
                so_far = ()
            now = TimeStep(step.observation, messages=given[len(so_far) :])
            first = TimeStep("", tools=tools, messages=opening)
            yield Situation.of(first, now, past, history_length, "tool", history)
            past.append(Turn.of(now, step.decision))
            so_far = (*given, step.decision.completion_message)


def terminal_ending(success: bool | None) -> Ending:
    if success is None:
        return "finished"
    return "success" if success else "failure"


def comparable(episodes: Sequence[Episode]) -> list[Episode]:
    """Return the episodes that baselines are computed from: those with a known reward, plus any imputed reward."""
    return [episode.with_imputed_reward() for episode in episodes if episode.reward_known]


def is_rewarded(episodes: Sequence[Episode]) -> bool:
    return any(episode.success or any(step.reward > 0 for step in episode.steps) for episode in episodes)

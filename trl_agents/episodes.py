"""The vocabulary: what environments, policies, credit and trainers hand to each other."""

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
        id: A hash of its pixels, by which alone images are compared.
        size: Its width and height.
        data: Empty where only the id has been read.
    """

    id: str
    size: tuple[int, int] = field(default=(0, 0), compare=False)
    data: bytes = field(default=b"", compare=False, repr=False)

    @property
    def mark(self) -> str:
        """The text that stands for it. A prompt has the image where its text has this."""
        return f"<image:{self.id}>"


Images = tuple[EncodedImage, ...]


def with_marks(text: str, images: Sequence[EncodedImage]) -> str:
    """The text, followed by the marks of the images that it does not place itself."""
    if not images:
        return text
    return text + "".join(image.mark for image in images if image.mark not in text)


class ImageToken(int):
    """Takes the place of the model's image placeholder among a prompt's token ids.

    Its value is negative and made of the image's hash. So prompts with different images differ as token ids, and no
    prefix tree, cache or merging of equal samples can take them for one.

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
    """The token ids as the model's processor gives them."""
    return [token.placeholder if isinstance(token, ImageToken) else token for token in tokens]


def image_tokens(tokens: Sequence[int]) -> list[ImageToken]:
    """One token for each image in a sequence, in their order."""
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
        messages: For `action_mode="tool"`: the chat messages that the model sees in the place of the observation, and
            after `reset` in the place of the goal too. The observation still tells states apart.
        images: What the agent sees with the observation, as PIL images or uint8 arrays. They tell states apart too.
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
        """Return this first time step of an episode, with any new rules and tools that a `later` one brings."""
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
        source: What wrote them. "outside" is a log or another program, whose chats are imitated as they are.
    """

    messages: Messages
    tools: Tools
    source: ChatSource


@dataclass(frozen=True)
class Call:
    """One request of an outside agent to the model. The model is given its `messages` and `tools` as they are.

    Attributes:
        max_tokens, stop: Where the agent wants the reply to end.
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
    """An earlier step, as a chat has it: the state, and the reply with its sampled `tokens`, if those are known."""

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
        goal: As `reset` gave it.
        rules: Those that hold now.
        observation, actions, free_form, messages: Of the present `TimeStep`.
        history: Earlier (observation, action) pairs, oldest first. The action is "" where a reply had none.
        action_mode: "generate", "choose" or "tool", which ask for different replies.
        replies: The model's whole reply at each step of `history`.
        tools: Their JSON schemas, in "tool".
        is_chat: The prompt is to have a turn for each step, as in "tool" and with `history="transcript"`.
        turns: If so, the steps of `history` in full.
        opening: The `messages` that `reset` gave.
        step: How many steps came before. Situations that differ only in this are equal.
        call: An outside agent's request, which is the whole prompt.
        images: Of the present `TimeStep`. In `goal`, `observation` and `history`, each image is a mark in the text,
            which becomes the image wherever a prompt has it.
        earlier_images: Those of the goal and of `history`.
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
        """In an episode that began with `first`, which is `updated_by` all since, and has come to `now` by `past`."""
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
        remark: What the reply said beside its calls or its answer, in rollouts that were stored without `message`.
        chat: The `messages` and `tools` that the model was given. None for an expert's or a random action.
        message: In "tool" and in a logged chat, the reply with its `content`, its `tool_calls` and its reasoning.
        cut_off: The reply to an outside agent's call reached a limit on its length.
        refusal: Why an endpoint did not take an outside agent's call.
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
        """Whether a log or another program wrote its prompt."""
        return self.chat is not None and self.chat.source == "outside"


@dataclass(frozen=True)
class Step:
    """One transition: what was seen, what was decided and what came of it.

    Attributes:
        observation, actions, free_form, state_key, privileged, expert_action: Of the `TimeStep` in which it was taken.
        messages, images: Of that one too.
        rules, tools: Those that held there.
        decision: The policy's `action`, whether the reply was `well_formed`, the `prompt` and `completion` texts,
            the `chat` that the model was given, and its `completion_message`.
        reward, terminated: Of the `TimeStep` that it led to. The last step's reward includes that of `reward_funcs`.
        environment_reward: If it does, the environment's alone.
        next_observation, next_actions, next_state_key, next_messages, next_images: Of that one too.
        truncated: The environment or `max_episode_steps` cut the episode off here.
        situation: What the policy was shown. It is not stored, and `Episode.situations` makes it again.
        next_known: False where a log does not say what an episode's last step led to.
        parent: In an outside agent's episode, the index of the step that this call follows from, or `NO_PARENT`.
            It is None where that is the step before.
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
        """What credit compares of its state: the key, or else the observation with the marks of its images."""
        return with_marks(self.observation, self.images) if self.state_key is None else self.state_key

    @property
    def next_state(self) -> str:
        """The same of the state that it led to."""
        key = self.next_state_key
        return with_marks(self.next_observation, self.next_images) if key is None else key

    @property
    def own_reward(self) -> float:
        """The environment's reward. Only this may tell states apart, since a judge can be noisy."""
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
        index: Which episode of its group it is.
        steps: Its transitions, in order.
        task_id: The task's `task_id`, or else its row number.
        goal, rules, goal_images: As `reset` gave them.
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
    goal_images: Images = ()

    @property
    def final_answer(self) -> str | None:
        """In "tool", what an outside agent returned, or else the last reply if that had no call. Otherwise None."""
        if self.steps[-1].returned_answer is not None:
            return self.steps[-1].returned_answer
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
        """Return a copy with a key for each observation, the last included. Own keys stay, and images still count."""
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
        """Return the episode as credit sees it, with `imputed_reward` added to the reward of its last step."""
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
        """Each step gets the chat that it was given. One that does not go on from the last step's begins anew."""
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
    """Return the episodes that baselines are made of: those with a known reward, as credit sees them."""
    return [episode.with_imputed_reward() for episode in episodes if episode.reward_known]


def is_rewarded(episodes: Sequence[Episode]) -> bool:
    return any(episode.success or any(step.reward > 0 for step in episode.steps) for episode in episodes)

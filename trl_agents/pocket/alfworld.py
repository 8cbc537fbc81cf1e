"""A prompt builder that summarizes an ALFWorld state in a few words, from the goal and the episode's history."""

import re
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property, lru_cache

from trl_agents.episodes import Situation
from trl_agents.pocket.words import SummaryWords

_NAME = re.compile(r"([a-z]+) \d+")
_STATES = {"clean": "clean", "heat": "hot", "cool": "cool"}
_TASKS = {"clean": "clean", "heat": "heat", "hot": "heat", "cool": "cool", "two": "two", "desklamp": "light"}
_LAMP = "desklamp"
_VERBS = ("open", "close", "examine", "look", "inventory", "use", "slice", *_STATES)


class ALFWorldPrompt:
    """A prompt builder for "choose", with one word for each action. It needs the whole episode as its history."""

    @cached_property
    def words(self) -> tuple[str, ...]:
        from alfworld.gen.constants import OBJECTS, RECEPTACLES

        places = sorted(kind.lower() for kind in RECEPTACLES)
        words = (
            *("task:", "place", *_TASKS.values(), "at:", "start", "target", "elsewhere", "holding:", "nothing"),
            *("wanted", "other", *_STATES.values(), "last:", "go", "take", "put", *_VERBS),
            *sorted(kind.lower() for kind in OBJECTS),
            *(f"go_{kind}_{visit}" for kind in places for visit in ("new", "seen")),
            *("go_target_new", "go_target_seen", "go_target_used", "go_wanted", "go_lamp"),
            *("take_wanted", "take_placed", "take_other", "put_target", "put_elsewhere"),
        )
        return SummaryWords(words)

    def __call__(self, situation: Situation) -> str:
        goal = _read_goal(situation.goal)
        memory = _remember(situation.history, situation.observation)
        at = "start"
        if memory.here:
            at = "target" if _kind(memory.here) == goal.target else "elsewhere"
        held = ["nothing"]
        if memory.held:
            held = ["wanted" if _kind(memory.held) == goal.thing else "other"]
        held += sorted(memory.states.get(memory.held, ()))
        last = _verb(situation.history[-1][1]) if situation.history else "start"
        return " ".join(["task:", goal.task, goal.thing, "at:", at, "holding:", *held, "last:", last])

    def label_actions(self, situation: Situation) -> list[str]:
        memory = _remember(situation.history, situation.observation)
        return list(_labels(tuple(situation.actions), situation.goal, memory))


@dataclass(frozen=True)
class _Goal:
    task: str
    thing: str
    target: str


@dataclass(frozen=True, eq=False)
class _Memory:
    """What the agent knows. `seen` maps each visited place to its objects, and `placed` has those it put down."""

    here: str = ""
    held: str = ""
    seen: dict[str, frozenset[str]] = field(default_factory=dict)
    states: dict[str, frozenset[str]] = field(default_factory=dict)
    placed: frozenset[str] = frozenset()


_EMPTY = _Memory()


@lru_cache(maxsize=16384)
def _labels(actions: tuple[str, ...], goal_text: str, memory: _Memory) -> tuple[str, ...]:
    goal = _read_goal(goal_text)
    return tuple([_label(action, goal, memory) for action in actions])


def _label(action: str, goal: _Goal, memory: _Memory) -> str:
    verb = _verb(action)
    names = _names(action)
    if verb == "go":
        return f"go_{_describe_place(names[0], goal, memory)}"
    if verb == "take":
        delivered = names[0] in memory.placed and _kind(names[1]) == goal.target
        if _kind(names[0]) != goal.thing:
            return "take_other"
        return "take_placed" if delivered else "take_wanted"
    if verb == "put":
        return "put_target" if _kind(names[1]) == goal.target else "put_elsewhere"
    return verb


def _describe_place(place: str, goal: _Goal, memory: _Memory) -> str:
    kind = _kind(place)
    things = memory.seen.get(place)
    if things is None:
        return f"{'target' if kind == goal.target else kind}_new"
    wanted = _of_kind(things, goal.thing)
    if kind == goal.target and wanted & memory.placed:
        return "target_used"
    if wanted and not memory.held:
        return "wanted"
    if goal.task == "light" and _of_kind(things, _LAMP):
        return "lamp"
    return f"{'target' if kind == goal.target else kind}_seen"


@lru_cache(maxsize=512)
def _remember(history: Sequence[tuple[str, str]], observation: str) -> _Memory:
    memory = _EMPTY
    results = [*(earlier for earlier, _ in history[1:]), observation]
    for (_, action), result in zip(history, results, strict=False):
        memory = _after(memory, action, result)
    return memory


@lru_cache(maxsize=16384)
def _after(memory: _Memory, action: str, result: str) -> _Memory:
    verb = _verb(action)
    names = _names(action)
    if result.startswith("Nothing happens") or not names:
        return memory
    name = names[0]
    seen = memory.seen
    shown = result.partition("you see")[2]
    if verb in ("go", "open") and shown:
        seen = {**seen, name: frozenset(_names(shown))}
    if verb == "go":
        return replace(memory, here=name, seen={name: frozenset(), **seen})
    if verb == "take":
        seen = {place: things - {name} for place, things in seen.items()}
        return replace(memory, held=name, seen=seen, placed=memory.placed - {name})
    if verb == "put":
        seen = {**seen, names[1]: seen.get(names[1], frozenset()) | {name}}
        return replace(memory, held="", seen=seen, placed=memory.placed | {name})
    if verb in _STATES:
        undone = {"hot", "cool"} if verb != "clean" else set()
        states = memory.states.get(name, frozenset()) - undone | {_STATES[verb]}
        return replace(memory, states={**memory.states, name: states})
    return memory if seen is memory.seen else replace(memory, seen=seen)


@lru_cache(maxsize=4096)
def _of_kind(things: frozenset[str], kind: str) -> frozenset[str]:
    return frozenset(thing for thing in things if _kind(thing) == kind)


@lru_cache(maxsize=1024)
def _read_goal(goal: str) -> _Goal:
    """Parse a goal. Its object is the first word outside the sentence template, and its target is the last word."""
    words = re.findall(r"[a-z]+", goal.lower())
    frame = {"put", "find", "examine", "look", "at", "a", "some", "the", *_TASKS}
    thing = next((word for word in words if word not in frame), "nothing")
    return _Goal(next((_TASKS[word] for word in words if word in _TASKS), "place"), thing, "".join(words[-1:]))


@lru_cache(maxsize=4096)
def _names(text: str) -> tuple[str, ...]:
    return tuple(found[0] for found in _NAME.finditer(text))


@lru_cache(maxsize=4096)
def _kind(name: str) -> str:
    return name.partition(" ")[0]


@lru_cache(maxsize=4096)
def _verb(action: str) -> str:
    verb = action.partition(" ")[0]
    return "put" if verb == "move" else verb or "nothing"


alfworld_prompt = ALFWorldPrompt()

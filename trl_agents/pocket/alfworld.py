"""ALFWorld in a few words, from the goal's text and from what the agent has seen and done."""

import re
from dataclasses import dataclass, field
from functools import cached_property, lru_cache

from trl_agents.episodes import Situation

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
        return (
            *("task:", "place", *_TASKS.values(), "at:", "start", "target", "elsewhere", "holding:", "nothing"),
            *("wanted", "other", *_STATES.values(), "last:", "go", "take", "put", *_VERBS),
            *sorted(kind.lower() for kind in OBJECTS),
            *(f"go_{kind}_{visit}" for kind in places for visit in ("new", "seen")),
            *("go_target_new", "go_target_seen", "go_target_used", "go_wanted", "go_lamp"),
            *("take_wanted", "take_placed", "take_other", "put_target", "put_elsewhere"),
        )

    def __call__(self, situation: Situation) -> str:
        goal, memory = _read_goal(situation.goal), _remember(situation)
        at = "start" if not memory.here else "target" if _kind(memory.here) == goal.target else "elsewhere"
        held = ["nothing"] if not memory.held else ["wanted" if _kind(memory.held) == goal.thing else "other"]
        held += sorted(memory.states.get(memory.held, ()))
        last = _verb(situation.history[-1][1]) if situation.history else "start"
        return " ".join(["task:", goal.task, goal.thing, "at:", at, "holding:", *held, "last:", last])

    def label_actions(self, situation: Situation) -> list[str]:
        goal, memory = _read_goal(situation.goal), _remember(situation)
        return [_label(action, goal, memory) for action in situation.actions]


@dataclass(frozen=True)
class _Goal:
    task: str
    thing: str
    target: str


@dataclass
class _Memory:
    """`seen` has the things last seen at each place that was visited, and `placed` those that the agent put down."""

    here: str = ""
    held: str = ""
    seen: dict[str, set[str]] = field(default_factory=dict)
    states: dict[str, set[str]] = field(default_factory=dict)
    placed: set[str] = field(default_factory=set)


def _label(action: str, goal: _Goal, memory: _Memory) -> str:
    verb, names = _verb(action), _names(action)
    if verb == "go":
        return f"go_{_describe_place(names[0], goal, memory)}"
    if verb == "take":
        delivered = names[0] in memory.placed and _kind(names[1]) == goal.target
        return "take_other" if _kind(names[0]) != goal.thing else "take_placed" if delivered else "take_wanted"
    if verb == "put":
        return "put_target" if _kind(names[1]) == goal.target else "put_elsewhere"
    return verb


def _describe_place(place: str, goal: _Goal, memory: _Memory) -> str:
    kind, things = _kind(place), memory.seen.get(place)
    if things is None:
        return f"{'target' if kind == goal.target else kind}_new"
    wanted = {thing for thing in things if _kind(thing) == goal.thing}
    if kind == goal.target and wanted & memory.placed:
        return "target_used"
    if wanted and not memory.held:
        return "wanted"
    if goal.task == "light" and _LAMP in map(_kind, things):
        return "lamp"
    return f"{'target' if kind == goal.target else kind}_seen"


@lru_cache(maxsize=512)
def _remember(situation: Situation) -> _Memory:
    memory = _Memory()
    results = [*(observation for observation, _ in situation.history[1:]), situation.observation]
    for (_, action), result in zip(situation.history, results, strict=False):
        verb, names = _verb(action), _names(action)
        if result.startswith("Nothing happens") or not names:
            continue
        if verb == "go":
            memory.here = names[0]
        if verb in ("go", "open") and (shown := result.partition("you see")[2]):
            memory.seen[names[0]] = set(_names(shown))
        elif verb == "go":
            memory.seen.setdefault(names[0], set())
        elif verb == "take":
            memory.held = names[0]
            memory.placed.discard(names[0])
            for things in memory.seen.values():
                things.discard(names[0])
        elif verb == "put":
            memory.held = ""
            memory.placed.add(names[0])
            memory.seen.setdefault(names[1], set()).add(names[0])
        elif verb in _STATES:
            undone = {"hot", "cool"} if verb != "clean" else set()
            memory.states[names[0]] = memory.states.get(names[0], set()) - undone | {_STATES[verb]}
    return memory


@lru_cache(maxsize=1024)
def _read_goal(goal: str) -> _Goal:
    """The thing is the first word that is not part of the sentence's frame, and the target is the last."""
    words = re.findall(r"[a-z]+", goal.lower())
    frame = {"put", "find", "examine", "look", "at", "a", "some", "the", *_TASKS}
    thing = next((word for word in words if word not in frame), "nothing")
    return _Goal(next((_TASKS[word] for word in words if word in _TASKS), "place"), thing, "".join(words[-1:]))


@lru_cache(maxsize=4096)
def _names(text: str) -> tuple[str, ...]:
    return tuple(found[0] for found in _NAME.finditer(text))


def _kind(name: str) -> str:
    return name.partition(" ")[0]


def _verb(action: str) -> str:
    verb = action.partition(" ")[0]
    return "put" if verb == "move" else verb or "nothing"


alfworld_prompt = ALFWorldPrompt()

"""`check_environment`: play an environment at random, and report what would hurt training."""

import random
import re
import time
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from contextlib import closing
from dataclasses import dataclass, field
from itertools import islice
from typing import Any

import cloudpickle

from trl_agents._utils.checks import check_count
from trl_agents._utils.texts import printable, task_name
from trl_agents.envs.mix import Factories, as_source
from trl_agents.envs.protocol import OUTCOME_FIELDS, same_state, state_of
from trl_agents.envs.runner import Act, EnvironmentRunner, Fault, Request, Reset
from trl_agents.episodes import TimeStep

# Below this many steps, observations may fail to repeat by chance.
_STEPS_TO_JUDGE = 20
# The action to send when there is no other to try. Models write such actions too.
_PROBE = "look around"
_CLOCK_TICK = 1.1


@dataclass
class Report:
    """The findings of `check_environment`. Print it to read them.

    Attributes:
        problems: Faults that would stop a run or corrupt its credit.
        notes: Findings that limit how the environment can be trained on, or that may be intended.
    """

    problems: list[str] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)
    episodes: int = 0
    steps: int = 0

    @property
    def ok(self) -> bool:
        return not self.problems

    def __str__(self) -> str:
        noun = "problems" if len(self.problems) > 1 else "problem"
        verdict = "No problems" if self.ok else f"{len(self.problems)} {noun}"
        lines = [f"{verdict} in {self.episodes} random episodes of {self.steps} steps in all."]
        lines += [f"Problem: {problem}" for problem in self.problems]
        lines += [f"Note: {note}" for note in self.notes]
        return printable("\n".join(lines))

    __repr__ = __str__


@dataclass(frozen=True)
class _Trace:
    task_id: str
    requests: list[Request]
    seen: list[TimeStep]


class _BrokenEnvironment(Exception):
    pass


def check_environment(
    environment_factory: Factories,
    tasks: Iterable[Mapping[str, Any]] = ({},),
    *,
    max_tasks: int = 4,
    episodes_per_task: int = 8,
    max_episode_steps: int = 20,
    actions: Sequence[str] = (),
) -> Report:
    """Play the first tasks at random, replay each episode on a second instance, and compare.

    Args:
        environment_factory: The same argument as the trainers take.
        tasks: A Dataset or a list of rows, as the trainers take.
        max_tasks, episodes_per_task, max_episode_steps: Limits on how much is played.
        actions: Actions to try where the environment lists none, or accepts more than it lists.

    Returns:
        A report to print, with `ok`, `problems` and `notes`.
    """
    check_count("max_tasks", max_tasks)
    check_count("episodes_per_task", episodes_per_task)
    check_count("max_episode_steps", max_episode_steps)
    source = as_source(environment_factory)
    rows = list(islice(tasks, max_tasks))
    if not rows or not all(isinstance(row, Mapping) for row in rows):
        raise ValueError(f"`tasks` is {tasks!r:.60}. Pass a Dataset, or a list with a dict for each task.")

    report = Report()
    rng = random.Random(0)
    in_use: dict[int, object] = {}
    groups: list[list[_Trace]] = []
    # One finding of each kind is enough.
    found: dict[str, str] = {}
    started = 0.0
    with closing(EnvironmentRunner(source, in_use)) as runner, closing(EnvironmentRunner(source, in_use)) as other:
        try:
            for number, row in enumerate(rows):
                reset = Reset(row, task_name(number if row.get("task_id") is None else row["task_id"]))
                group: list[_Trace] = []
                groups.append(group)
                for _ in range(episodes_per_task):
                    group.append(_play(runner, reset, rng, max_episode_steps, actions))
                    started = started or time.monotonic()
                    found = _compare(group[-1], group[0], other) | found
            # A clock in the observations changes only after a second has passed.
            time.sleep(max(started + _CLOCK_TICK - time.monotonic(), 0))
            found = found or _compare(groups[0][0], groups[0][0], other)
        except _BrokenEnvironment as error:
            found["broken"] = str(error)

    traces = [trace for group in groups for trace in group]
    report.episodes = len(traces)
    report.steps = sum(len(trace.seen) - 1 for trace in traces)
    report.problems = list(found.values())
    if "broken" not in found:
        report.problems += _never_repeating(groups)
        report.notes = _notes(traces, bool(actions))
    try:
        cloudpickle.dumps(source)
    except Exception as error:
        report.notes.append(f"The factory cannot be sent to worker processes ({error}), so it can have no time limit.")
    return report


def _call(runner: EnvironmentRunner, requests: Sequence[Request]) -> TimeStep:
    """Send the last of an episode's requests. The earlier ones serve only for the error message."""
    try:
        outcome = runner(requests[-1])
    except ValueError as error:
        raise _BrokenEnvironment(str(error)) from None
    if isinstance(outcome, Fault):
        raise _BrokenEnvironment(f"{_where(requests)}, the environment {outcome.summary}\n{outcome.details}".rstrip())
    return outcome


def _where(requests: Sequence[Request]) -> str:
    reset, *acts = requests
    assert isinstance(reset, Reset)
    taken = [act.action for act in acts if isinstance(act, Act)]
    return f"On task {reset.task_id!r}, {f'after the actions {taken}' if taken else 'in `reset`'}"


def _play(runner: EnvironmentRunner, reset: Reset, rng: random.Random, limit: int, fallback: Sequence[str]) -> _Trace:
    trace = _Trace(reset.task_id, [reset], [_call(runner, [reset])])
    while len(trace.seen) <= limit:
        now = trace.seen[-1]
        if now.terminated or now.truncated:
            break
        choices = list(now.actions)
        if now.free_form or not now.actions:
            choices += fallback
        action = rng.choice(choices or [_PROBE])
        trace.requests.append(Act(action, last=len(trace.seen) == limit))
        trace.seen.append(_call(runner, trace.requests))
    return trace


def _compare(trace: _Trace, first_of_task: _Trace, other: EnvironmentRunner) -> dict[str, str]:
    for t, seen in enumerate(trace.seen):
        again = _call(other, trace.requests[: t + 1])
        if t == 0 and same_state(seen, again):
            again = first_of_task.seen[0]
        if same_state(seen, again):
            continue
        if t == 0:
            return {
                "start": f"Two resets on task {trace.task_id!r} began differently: {_difference(seen, again)}. The "
                "episodes of a group are compared, so they should start alike. Take any randomness from a seed in the "
                "task, keep the time of day out of the text, and clear in `reset` what the last episode left behind."
            }
        return {
            "outcome": f"{_where(trace.requests[: t + 1])}, two episodes had different outcomes: "
            f"{_difference(seen, again)}. SHADOW takes that for two different states. Seed the environment from its "
            "task, or set `state_key` if only the text is noisy."
        }
    return {}


def _difference(a: TimeStep, b: TimeStep) -> str:
    parts = {
        "observation" if a.state_key is None else "state_key": (state_of(a)[0], state_of(b)[0]),
        "actions": (str(sorted(a.actions)), str(sorted(b.actions))),
        **{name: (str(getattr(a, name)), str(getattr(b, name))) for name in OUTCOME_FIELDS},
    }
    name, (one, other) = next((name, pair) for name, pair in parts.items() if pair[0] != pair[1])
    return f"`{name}` was {_contrast(one, other)}"


def _contrast(one: str, other: str) -> str:
    """Return excerpts of both texts, starting a little before their first difference."""
    parting = next((i for i, (a, b) in enumerate(zip(one, other, strict=False)) if a != b), min(len(one), len(other)))
    start = max(parting - 30, 0)
    prefix = "…" if start > 0 else ""
    return " and then ".join(repr(prefix + text[start : start + 80]) for text in (one, other))


def _never_repeating(groups: Sequence[Sequence[_Trace]]) -> list[str]:
    # For each task, the text of the non-terminal state after each distinct history.
    tasks = [
        {
            tuple(trace.requests[1 : t + 1]): state_of(seen)[0]
            for trace in group
            for t, seen in enumerate(trace.seen)
            if not seen.terminated
        }
        for group in groups
    ]
    advice = "SHADOW and GiGPO compare equal observations, so steps will get little credit of their own."
    clock = next(filter(None, map(_find_clock, tasks)), None)
    if clock:
        return [
            f"A number in the observation follows the step, whatever the actions were: {clock}. {advice} If that is a "
            "clock or a counter, leave it out, or set `state_key` to the text without it."
        ]
    histories = sum(map(len, tasks))
    states = sum(len(set(texts.values())) for texts in tasks)
    if states == histories >= _STEPS_TO_JUDGE:
        return [f"No observation ever repeated. {advice} Set `state_key` to what matters of a state."]
    return []


def _find_clock(texts: Mapping[tuple[Request, ...], str]) -> str | None:
    """Return sample readings of a number that depends only on the step, or None.

    A number is identified by the word before it, and must have one value at each step and a new one at the next.
    """
    readings: dict[str, dict[int, list[str]]] = defaultdict(lambda: defaultdict(list))
    for history, text in texts.items():
        for before, number in re.findall(r"([^\W\d]*[^\w\n]*)(\d+(?:[:.]\d+)*)", text):
            readings[before][len(history)].append(number)
    for before, by_step in readings.items():
        values = [numbers[0] for _, numbers in sorted(by_step.items())]
        steady = all(len(set(numbers)) == 1 for numbers in by_step.values())
        confirmed = sum(len(numbers) > 1 for numbers in by_step.values()) >= 3
        if steady and confirmed and len(set(values)) == len(values):
            return ", ".join(repr(before + value) for value in values[:3])
    return None


def _notes(traces: Sequence[_Trace], tried_others: bool) -> list[str]:
    notes = []
    seen = [time_step for trace in traces for time_step in trace.seen]
    if any(not (step.actions or step.terminated or step.truncated) for step in seen):
        notes.append(
            'Some states list no `actions`, so only `action_mode="generate"` can train on this. To have such states '
            "checked, pass `actions` to try."
        )
    elif not tried_others and any(step.free_form for step in seen):
        notes.append(
            "It takes more than the actions that it lists, and only those were tried. Pass others as `actions`."
        )
    if all(trace.seen[-1].success for trace in traces):
        notes.append("Every random episode counted as a success. Check what sets `success`.")
    if not any(trace.seen[0].goal for trace in traces):
        notes.append("`reset` sets no `goal`. A task that is only in the first observation soon leaves the prompt.")
    if not any(step.reward for trace in traces for step in trace.seen[1:]):
        notes.append("Random play was never rewarded. SHADOW learns only once some episodes do better than others.")
    elif all(step.success is None for step in seen):
        notes.append("Nothing sets `success`, so the success rate is unknown unless `success_reward` is set.")
    elif any(step.terminated and step.reward > 0 for step in seen) and not any(step.success for step in seen):
        notes.append("Episodes ended with a reward but without `success`, so the success rate may stay at 0.")
    return notes

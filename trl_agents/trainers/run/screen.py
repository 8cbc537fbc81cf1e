"""A run's terminal output, and its file of all metrics."""

import json
import time
from collections import defaultdict
from collections.abc import Mapping, Sequence
from pathlib import Path
from statistics import fmean
from typing import Any

from tqdm.auto import tqdm
from transformers import PrinterCallback, TrainerCallback, TrainerControl, TrainerState

from trl_agents._utils.bars import bar, duration
from trl_agents._utils.files import write_text
from trl_agents._utils.texts import printable, without_middle
from trl_agents._utils.tool_calls import NO_CALL_YET
from trl_agents.episodes import Episode
from trl_agents.trainers.agent_config import AgentConfig
from trl_agents.trainers.run.clock import Pace
from trl_agents.trainers.run.progress import RolloutProgress

METRICS_FILE = "metrics.jsonl"
_FIGURES = {"success": "success_rate", "score": "score", "return": "reward", "length": "episode_length"}
_COUNTS = {"crashed": "dropped_episodes", "unscored": "unscored_episodes"}
_LONGEST_PROMPT = 1600
_LONGEST_REPLY = 600
# A batch of demonstrations takes only a moment, so losses are printed at most this often.
_SECONDS_BETWEEN_LOSSES = 15
# The worst-case remaining time is shown if it is at least this many times the estimate.
_WORTH_A_RANGE = 1.5


class Screen(PrinterCallback):
    """Shows progress bars, and prints one line for each rollout and evaluation.

    It replaces `Trainer`'s printing callback, so `remove_callback(PrinterCallback)` silences it.
    """

    def __init__(self, progress: RolloutProgress) -> None:
        self._progress = progress
        self._figures: dict[str, list[float]] = defaultdict(list)
        self._updates: tqdm | None = None

    def note(self, metrics: Mapping[str, float]) -> None:
        """Collect metrics for the current rollout's line."""
        for name, value in metrics.items():
            self._figures[name].append(value)

    def begin_updates(self, count: int, with_bar: bool) -> None:
        self._updates = bar(f"rollout {self._progress.rollouts}, learning", count, "updates", with_bar)

    def show_first_step(self, episode: Episode) -> None:
        decision = episode.steps[0].decision
        prompt = without_middle(decision.prompt, _LONGEST_PROMPT)
        reply = without_middle(decision.completion, _LONGEST_REPLY)
        _say(f"--- The first prompt ---\n{prompt.rstrip()}\n--- and its reply ---\n{reply}\n---")

    def show_evaluation(self, name: str, metrics: Mapping[str, float]) -> None:
        begun = metrics["episodes"] + metrics["dropped_episodes"]
        _say("  ".join([name, *_outcomes(metrics), f"({begun:g} episodes, {duration(metrics['runtime'])})"]))

    def on_train_begin(self, args: AgentConfig, state: TrainerState, control: TrainerControl, **_: Any) -> None:
        self._rollout_began = time.perf_counter()
        self._shown = self._rollout_began
        self._pace = Pace()
        self._first_step = state.global_step
        self._figures.clear()

    def on_step_end(self, args: AgentConfig, state: TrainerState, control: TrainerControl, **_: Any) -> None:
        if self._updates is not None:
            self._updates.update()
        if self._progress.at_boundary or control.should_training_stop:
            self.close()
            if state.is_world_process_zero:
                self._show_rollout(args, state)
            self._figures.clear()
            self._rollout_began = time.perf_counter()

    def on_evaluate(self, *_: Any, **__: Any) -> None:
        self._rollout_began = time.perf_counter()

    def on_log(self, *_: Any, **__: Any) -> None:
        """Print nothing. All metrics go to `report_to` and to the metrics file."""

    def close(self) -> None:
        if self._updates is not None:
            self._updates.close()
        self._updates = None

    def _show_rollout(self, args: AgentConfig, state: TrainerState) -> None:
        now = time.perf_counter()
        means = {name: fmean(values) for name, values in self._figures.items()}
        steps_left = state.max_steps - state.global_step
        played = "environment_steps" in means
        growth = args.max_episode_steps / means["episode_length"] if means.get("episode_length") else 1.0
        self._pace.note_rollout(state.global_step - self._first_step, growth)
        self._first_step = state.global_step
        if not played and steps_left > 0 and now - self._shown < _SECONDS_BETWEEN_LOSSES:
            return
        self._shown = now
        planned = self._progress.plan.rollouts
        unit = "rollout" if played else "batch"
        total_episodes = f"/{planned}" if planned else ""
        parts = [f"{unit} {self._progress.rollouts}{total_episodes}"]
        if played:
            parts += _outcomes(means)
        wanted = "entropy" if played else "loss"
        parts += [f"{wanted} {value:.2f}" for name, value in means.items() if name.rpartition("/")[2] == wanted][:1]
        if played:
            parts.append(f"{means['environment_steps'] / (now - self._rollout_began):.1f} steps/s")
        if steps_left > 0:
            parts.append(self._time_left(steps_left))
        _say("  ".join(parts))

    def _time_left(self, steps: int) -> str:
        limit = self._progress.time_limit.seconds_left
        likely, most = (min(seconds, limit) for seconds in self._pace.seconds_for(steps))
        if most < _WORTH_A_RANGE * likely:
            return f"{duration(likely)} left"
        return f"{duration(likely)} left, or {duration(most)} if episodes run to their limit"


class MetricsFile(TrainerCallback):
    """Writes `log_history` as JSON Lines, and keeps the file up to date during training."""

    _writes_file = False

    def on_train_begin(self, args: AgentConfig, state: TrainerState, control: TrainerControl, **_: Any) -> None:
        self._writes_file = args.should_save
        if self._writes_file:
            write_text(Path(args.output_dir, METRICS_FILE), _as_lines(state.log_history))

    def on_log(self, args: AgentConfig, state: TrainerState, control: TrainerControl, **_: Any) -> None:
        if self._writes_file and Path(args.output_dir).is_dir():
            with Path(args.output_dir, METRICS_FILE).open("a", encoding="utf-8") as file:
                file.write(_as_lines(state.log_history[-1:]))


def episode_samples(episodes: Sequence[Episode], advantages: Sequence[float] | None) -> list[dict[str, Any]]:
    """Return a row for `log_completions` per episode: its start, its steps, its return and its mean advantage."""
    samples = []
    start = 0
    for episode in episodes:
        steps = episode.steps
        end = start + len(steps)
        turns = (f"> {step.decision.completion or step.action}\n{step.next_observation}" for step in steps)
        first = "" if steps[0].observation == NO_CALL_YET else steps[0].observation
        samples.append(
            {
                "prompt": printable(f"{episode.goal}\n{first}".strip()),
                "completion": printable("\n".join(without_middle(turn, _LONGEST_REPLY) for turn in turns)),
                "return": episode.total_reward if episode.reward_known else float("nan"),
                "advantage": float("nan") if advantages is None else fmean(advantages[start:end]),
            }
        )
        start = end
    return samples


def _outcomes(metrics: Mapping[str, float]) -> list[str]:
    parts = []
    for label, name in _FIGURES.items():
        if name in metrics:
            parts.append(f"{label} {metrics[name]:.2f}")
        elif label != "score":
            parts.append(f"{label} unknown")
    return parts + [f"{metrics[name]:g} {label}" for label, name in _COUNTS.items() if metrics.get(name)]


def _as_lines(lines: Sequence[Mapping[str, Any]]) -> str:
    return "".join(json.dumps(line, default=str) + "\n" for line in lines)


def _say(text: str) -> None:
    print(printable(text), flush=True)

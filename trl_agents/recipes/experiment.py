"""The experiment that the demo and the recipes run: evaluate, train, save, and evaluate again."""

import json
import time
from collections import Counter
from collections.abc import Mapping
from contextlib import closing, nullcontext
from dataclasses import replace
from pathlib import Path
from typing import Any

from datasets import Dataset

from trl_agents._utils.bars import duration
from trl_agents._utils.files import write_json
from trl_agents._utils.hashing import derive_seed
from trl_agents._utils.ranks import on_first_rank
from trl_agents._utils.texts import printable
from trl_agents.policy.protocol import random_policy
from trl_agents.rollout.loop import assign_tasks
from trl_agents.rollout.metrics import episode_metrics, outcome_metrics, outcomes_of_part
from trl_agents.rollout.play import play
from trl_agents.rollout.stopwatch import Stopwatch
from trl_agents.trainers.agent_trainer import AgentTrainer
from trl_agents.trainers.run.files import on_saving_ranks
from trl_agents.trainers.tasks import tasks_checksum
from trl_agents.trainers.trl_seam import surviving_upload_errors

_RANDOM_EPISODES_PER_TASK = 8
_STAGES = {"random": "random policy", "before": "before training", "after": "after training"}
_BEFORE = "before_training.json"
# For the timing trial: the number of tasks, the number of steps, and the cost of a step with its update as a multiple
# of playing it. Decoding costs far more than the update, and far less per sample in a batch than alone.
_CHOOSE_TRIAL = (2, 2, 3)
_GENERATE_TRIAL = (8, 1, 1)
_LONG_RUN_SECONDS = 3600


def train_and_report(
    trainer: AgentTrainer,
    test_tasks: Dataset,
    started: float | None = None,
    *,
    other_tests: Mapping[str, Dataset] | None = None,
    **notes: Any,
) -> dict[str, Any]:
    """Train and save the model. Print held-out results before and after, and write them to `results.json`.

    Args:
        trainer: Any of the trainers.
        test_tasks: The held-out tasks.
        started: The `time.perf_counter()` from which the run's duration is counted. Defaults to the time of the call.
        other_tests: More sets of held-out tasks by name, which are evaluated after training.
        notes: Extra entries for `results.json`.

    Returns:
        The content of `results.json`.
    """
    started = time.perf_counter() if started is None else started
    args = trainer.args

    def say(text: str) -> None:
        if trainer.is_world_process_zero():
            print(printable(text), flush=True)

    is_held_out = trainer.player.check_held_out(test_tasks)
    described = f"{len(test_tasks)} {'held-out tasks' if is_held_out else 'tasks, NOT HELD OUT'}"
    # A trainer that has already trained just continues, so its output folder needs no check.
    is_resumed = bool(trainer.state.global_step or trainer.check_start()[0])
    record = Path(args.output_dir, _BEFORE)
    test_checksum = tasks_checksum(test_tasks)
    stages: dict[str, Any] = on_first_rank(
        lambda: json.loads(record.read_bytes()) if is_resumed and record.exists() else {}
    )
    if stages.pop("tasks", None) != test_checksum:
        warning = None if is_resumed else _long_run_warning(trainer, len(test_tasks))
        if warning:
            say(warning)
        say(f"Before training: playing {described}.")
        # An external agent has no list of actions for a random policy to pick from.
        stages = {} if trainer.player.has_harness else {"random": _random_baseline(trainer, test_tasks)}
        stages["before"] = _measure(trainer, test_tasks, "test_before")[0]
        on_saving_ranks(args, write_json, record, stages | {"tasks": test_checksum})
    trainer.train()
    # Save first, so that a failure in evaluation cannot lose the model.
    trainer.save_locally()
    trainer.save_state()
    others: dict[str, dict[str, float]] = {}
    by_type = {}
    stages["after"], by_type["test"] = _measure(trainer, test_tasks, "test_after")
    if "success_rate" in stages["after"]:
        # If an environment reports only wins, its success rate is unknown until the first win, and was really 0.
        stages = {stage: {"success_rate": 0.0, **metrics} for stage, metrics in stages.items()}
    for name, tasks in (other_tests or {}).items():
        others[name], by_type[name] = _measure(trainer, tasks, name)
    trainer.create_model_card()
    if args.push_to_hub:
        with surviving_upload_errors():
            trainer.push_to_hub()

    results = _figures(stages | {f"after_{name}": metrics for name, metrics in others.items()})
    results |= {
        **({"success_after_by_type": by_type} if any(by_type.values()) else {}),
        "warm_start": trainer.warm_start,
        "test_tasks": len(test_tasks),
        "held_out": is_held_out,
        "rollouts": trainer.progress.rollouts,
        "seed": args.seed,
        "seconds": round(time.perf_counter() - started, 1),
        **notes,
    }
    if trainer.is_world_process_zero():
        write_json(Path(args.output_dir, "results.json"), results)

    rows = {label: stages[stage] for stage, label in _STAGES.items() if stage in stages}
    rows |= {f"after, {name}": metrics for name, metrics in others.items()}
    say(_table(f"On {described}", rows))
    for kind in by_type["test"]:
        figures = (f"{_shown(rates[kind])} ({name})" for name, rates in by_type.items() if kind in rates)
        say(f"    {kind}: {', '.join(figures)}")
    if trainer.warm_start:
        say(f'"Before training" follows a warm start: {trainer.warm_start}.')
    if results.get("critic_uses_expert"):
        say("The critic drew on the environment's expert, so this is not learning from rewards alone.")
    say(f"\nThis took {results['seconds']:.0f} s. The model and results.json are in {args.output_dir}.")
    return results


def _figures(stages: Mapping[str, Mapping[str, float]]) -> dict[str, Any]:
    """Return the metric entries of results.json. An unknown success rate or reward is null."""
    figures: dict[str, Any] = {}
    for stage, metrics in stages.items():
        figures[f"success_{stage}"] = metrics.get("success_rate")
        figures[f"reward_{stage}"] = metrics.get("reward")
        if "score" in metrics:
            figures[f"score_{stage}"] = metrics["score"]
        for name in ("dropped_episodes", "unscored_episodes"):
            if metrics.get(name):
                figures[f"{name}_{stage}"] = int(metrics[name])
    return figures


def _table(title: str, rows: Mapping[str, Mapping[str, float]]) -> str:
    has_score = any("score" in metrics for metrics in rows.values())
    columns = {"success": "success_rate", **({"score": "score"} if has_score else {}), "reward": "reward"}
    width = max(len(title), 23)
    lines = ["", f"{title:<{width}}" + "".join(f"{column:>8}" for column in columns)]
    for label, metrics in rows.items():
        line = f"  {label:<{width - 2}}" + "".join(f"{_shown(metrics.get(name)):>8}" for name in columns.values())
        if metrics.get("dropped_episodes"):
            line += f"  ({metrics['dropped_episodes']:g} episodes crashed, and count as not solved)"
        lines.append(line)
    return "\n".join(lines)


def _shown(figure: float | None) -> str:
    return "unknown" if figure is None else f"{figure:.2f}"


def _long_run_warning(trainer: AgentTrainer, test_count: int) -> str | None:
    """Time a few steps on a CPU, and return a warning if the run would be long.

    The estimate assumes that a group costs no more than one episode, so the run is seldom shorter.
    """
    args = trainer.args
    tasks = trainer.train_dataset
    if not args.use_cpu or args.use_vllm or trainer.supervised or trainer.player.has_harness:
        return None
    count, steps, passes = _CHOOSE_TRIAL if args.action_mode == "choose" else _GENERATE_TRIAL
    assignments = assign_tasks(tasks, range(min(len(tasks), count)), 1, derive_seed(args.seed, "pace"))
    settings = replace(args.acting_settings(), max_episode_steps=min(args.max_episode_steps, steps))
    stopwatch = Stopwatch()
    player = trainer.player
    with closing(player.pool), player.model_backend() as backend:
        policy = player.mode.policy(backend, args.temperature)
        episodes = play(policy, player.pool, assignments, settings, max_dropped_rate=1.0, stopwatch=stopwatch).episodes
    pace = stopwatch.metrics().get("time/acting", 0.0) / sum(len(episode.steps) for episode in episodes)
    rollouts = trainer.progress.plan.rollouts or args.max_steps / (args.updates_per_rollout or 4)
    seconds = pace * args.max_episode_steps * (passes * rollouts * args.tasks_per_rollout + 2 * test_count)
    if seconds < _LONG_RUN_SECONDS or args.max_minutes:
        return None
    return (
        f"A step takes {pace:.1f} s on this CPU, so the run would take about {duration(seconds)} if episodes reach "
        "their step limit. A GPU, `--preset pocket` where the recipe has it, `--max_minutes`, or a lower "
        "`--max_rollouts` and `--eval_tasks` make it shorter."
    )


def _measure(trainer: AgentTrainer, tasks: Dataset, prefix: str) -> tuple[dict[str, float], dict[str, float | None]]:
    """Evaluate, and return the metrics without their prefix and the success rate of each `task_type`."""
    episodes, metrics = trainer.evaluate_episodes(tasks, prefix)
    kinds = Counter(map(str, tasks["task_type"] if "task_type" in tasks.column_names else ()))
    by_type = {}
    for kind, count in sorted(kinds.items()):
        finished = [episode for episode in episodes if str(episode.task["task_type"]) == kind]
        assigned = count * (trainer.args.num_generations_eval or 1)
        by_type[kind] = outcome_metrics(outcomes_of_part(finished, assigned, whole=episodes)).get("success_rate")
    return {name.removeprefix(f"{prefix}_"): value for name, value in metrics.items()}, by_type


def _random_baseline(trainer: AgentTrainer, tasks: Dataset) -> dict[str, float]:
    seed = derive_seed(trainer.args.seed, "random policy")
    assignments = assign_tasks(tasks, range(len(tasks)), _RANDOM_EPISODES_PER_TASK, seed)
    with closing(trainer.player.pool):
        episodes = trainer.player.play(nullcontext(random_policy), assignments, label="random policy")
    return episode_metrics(episodes, len(assignments))

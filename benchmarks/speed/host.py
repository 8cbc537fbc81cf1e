"""The host's share of a run on two GPUs, measured on two CPU processes. `hollow_run.py` says what is left out."""

import json
import statistics
import tempfile
from pathlib import Path

from benchmarks.speed.hollow_run import save_model
from tests.ranks.launching import PROJECT, launch

LOGGED_PHASES = {
    "acting": ["acting"],
    "environments": ["environments"],
    "rescoring": ["rescoring"],
    "credit and saving": ["credit", "saving"],
    "reference and update": ["update"],
}


def host_iteration(options):
    """The host's seconds for one ALFWorld iteration of the paper's size under ZeRO-3, here and in `--against`."""
    checkouts = {"this checkout": PROJECT} | ({options.against: Path(options.against)} if options.against else {})
    flags = ["--max_rollouts", 1, "--tasks_per_rollout", options.tasks, "--use_peft", options.use_peft]
    columns = {}
    for name, checkout in checkouts.items():
        seen = run(options, checkout, "DeepSpeedEngine", flags)
        steps = seen["log"][0]["environment_steps"]
        print(f"{name}: {steps:.0f} steps, {len(seen['training_step'])} passes a rank, {seen['plan']}", flush=True)
        columns[name] = phases(seen)
    print(f"| seconds | {' | '.join(columns)} |")
    print("| --- " * (len(columns) + 1) + "|")
    for phase in columns["this checkout"]:
        print(f"| {phase} | {' | '.join(f'{column[phase]:.1f}' for column in columns.values())} |")
    if options.against:
        for total in ("all", "CPU-seconds of a rank"):
            print(f"ratio, {total}: {columns['this checkout'][total] / columns[options.against][total]:.2f}")


def zero3_pass(options):
    """The host's CPU-seconds for a pass with LoRA and checkpointing, under DDP and ZeRO-3, in the second rollout."""
    flags = "--max_rollouts 2 --tasks_per_rollout 2 --max_episode_steps 4 --updates_per_rollout 2 --use_peft true"
    flags += " --per_device_train_batch_size 2 --activation_checkpointing true --environment_workers 0"
    runs = {"DDP": (PROJECT, "DistributedDataParallel"), "ZeRO-3": (PROJECT, "DeepSpeedEngine")}
    if options.against:
        runs[f"ZeRO-3 in {options.against}"] = (Path(options.against), "DeepSpeedEngine")
    means = {}
    for name, (checkout, engine) in runs.items():
        seen = run(options, checkout, engine, flags.split())
        gathered = seen["sync_weights"][-1]["began"]
        passes = [one["cpu"] for one in seen["training_step"] if one["began"] > gathered]
        means[name] = statistics.fmean(passes)
        first = ", ".join(f"{seconds:.2f}" for seconds in passes[:3])
        print(
            f"{name}: {means[name]:.2f} s a pass over {len(passes)}, {means[name] / means['DDP']:.1f} times DDP's. "
            f"After the gathering: {first}. The slowest: {max(passes):.2f}.",
            flush=True,
        )


def run(options, checkout, engine, flags):
    """Run this checkout's `hollow_run` on the package and the recipe of `checkout`. Return what the first rank saw."""
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        for part in ("trl_agents", "recipes"):
            (folder / part).symlink_to(checkout.resolve() / part)
        save_model(folder / "model", options.model)
        command = ["-m", "benchmarks.speed.hollow_run", folder / "model", games(options), "--output_dir", "out"]
        if engine == "DeepSpeedEngine":
            command = ["-m", "tests.ranks.without_building", *command, "--deepspeed", folder / "model/zero3.json"]
        launch("multi_gpu", *command, *flags, cwd=folder, timeout=None, env={"DS_ACCELERATOR": "cpu"})
        seen = json.loads((folder / "out/seen.json").read_text())
    assert seen["engine"] == engine and all(line["grad_norm"] > 0 for line in seen["log"][:-1])
    return seen


def games(options):
    return "demo" if options.alfworld_dir in (None, "demo") else Path(options.alfworld_dir).resolve()


def phases(seen):
    seconds = {"sending weights": sum(one["wall"] for one in seen["sync_weights"])}
    for phase, names in LOGGED_PHASES.items():
        seconds[phase] = sum(line.get(f"time/{name}", 0) for line in seen["log"] for name in names)
    total = seen["wall"][1] - seen["wall"][0]
    seconds["the rest"] = total - sum(seconds.values())
    return seconds | {"all": total, "CPU-seconds of a rank": seen["cpu"][1] - seen["cpu"][0]}

"""Everything that has to be seen on a GPU, without a network. It writes one report.

python -m benchmarks.gpu_check [--parts NAME ...] [--output FOLDER]

Each part is a process of its own, with a limit of 8 minutes. The report keeps the parts of earlier calls.
Without a GPU, or with `--size tiny`, the same code runs on tiny models.
"""

import argparse
import json
import os
import subprocess
import sys
import time
from pathlib import Path

PROJECT = Path(__file__).parents[2]
# Each one's module, and its arguments.
PARTS = {
    "tests": ["tests"],
    "pocket": ["pocket"],
    "memory": ["memory"],
    "iteration": ["iteration", "own"],
    "baseline": ["iteration", "baseline"],
    "vllm": ["iteration", "vllm"],
    "deepspeed": ["iteration", "deepspeed"],
}
SECONDS = 470
OFFLINE = dict(HF_HUB_OFFLINE="1", HF_HUB_DISABLE_TELEMETRY="1", VLLM_NO_USAGE_STATS="1", DO_NOT_TRACK="1")


def run_part(name: str, size: str, folder: Path) -> dict:
    module, *arguments = PARTS[name]
    result, log, start = folder / f"{name}.json", folder / f"{name}.log", time.perf_counter()
    result.unlink(missing_ok=True)
    paths = os.pathsep.join(filter(None, [str(PROJECT), os.environ.get("PYTHONPATH")]))
    command = [sys.executable, "-m", f"benchmarks.gpu_check.{module}", size, str(result), *arguments]
    with log.open("w") as output:
        variables = os.environ | OFFLINE | {"PYTHONPATH": paths}
        try:
            options = dict(cwd=PROJECT, env=variables, stdout=output, stderr=output, timeout=SECONDS)
            ending = f"exit code {subprocess.run(command, **options).returncode}"
        except subprocess.TimeoutExpired:
            ending = f"the limit of {SECONDS} s"
    tail = log.read_text(errors="replace")[-1500:]
    failure = {"status": "failed", "text": f"It ended with {ending}. The end of {log.name}:\n\n```\n{tail}\n```"}
    found = json.loads(result.read_text()) if result.exists() else failure
    result.write_text(json.dumps(found | {"seconds": round(time.perf_counter() - start), "size": size}))
    return found


def write_report(folder: Path, machine: str) -> str:
    sections = [f"# GPU check\n\n{machine}"]
    for name in PARTS:
        if (path := folder / f"{name}.json").exists():
            part = json.loads(path.read_text())
            sections.append(
                f"## {name}: {part['status']} ({part['size']} size, {part['seconds']} s)\n\n{part['text']}"
            )
    (folder / "report.md").write_text(report := "\n\n".join(sections) + "\n")
    return report


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--parts", nargs="+", choices=list(PARTS), default=list(PARTS))
    parser.add_argument("--size", choices=("full", "tiny"), help="full if there is a GPU")
    parser.add_argument("--output", type=Path, default=Path("outputs/gpu-check"))
    options = parser.parse_args()
    from importlib.metadata import version

    import torch

    gpus = torch.cuda.device_count()
    device = f"{gpus} x {torch.cuda.get_device_name()}" if gpus else "No GPU: this is a rehearsal on a CPU"
    machine = f"{device}, with {', '.join(f'{name} {version(name)}' for name in ('torch', 'transformers', 'trl'))}."
    (folder := options.output.absolute()).mkdir(parents=True, exist_ok=True)
    statuses = []
    for name in options.parts:
        statuses.append(run_part(name, options.size or ("full" if gpus else "tiny"), folder)["status"])
        print(f"{name}: {statuses[-1]}", flush=True)
        report = write_report(folder, machine)
    print(f"\n{report}\nThis is {folder / 'report.md'}.")
    sys.exit("failed" in statuses)


if __name__ == "__main__":
    main()

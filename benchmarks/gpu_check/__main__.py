"""Everything that has to be seen on a GPU, without a network. It writes one report.

python -m benchmarks.gpu_check [--parts NAME ...] [--output FOLDER]

Each part is a process of its own, with a limit of 8 minutes. The report keeps the parts of earlier calls.
Without a GPU, or with `--size tiny`, the same code runs on tiny models.
"""

import argparse
import contextlib
import json
import os
import re
import signal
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
# A run survives these, but slowly, so here they count as faults.
FALLBACK = re.compile(r"(?:CUDA graphs are not used|FlexAttention is not used|Prefixes are not|Replies do not join).*")
OFFLINE = dict(HF_HUB_OFFLINE="1", HF_HUB_DISABLE_TELEMETRY="1", VLLM_NO_USAGE_STATS="1", DO_NOT_TRACK="1")


def run_part(name: str, size: str, folder: Path) -> dict:
    module, *arguments = PARTS[name]
    result, log, start = folder / f"{name}.json", folder / f"{name}.log", time.perf_counter()
    result.unlink(missing_ok=True)
    paths = os.pathsep.join(filter(None, [str(PROJECT), os.environ.get("PYTHONPATH")]))
    command = [sys.executable, "-m", f"benchmarks.gpu_check.{module}", size, str(result), *arguments]
    with log.open("w") as output:
        options = dict(cwd=PROJECT, env=os.environ | OFFLINE | {"PYTHONPATH": paths}, stdout=output, stderr=output)
        process = subprocess.Popen(command, process_group=0, **options)
        try:
            ending = process.wait(SECONDS) and f"exit code {process.returncode}"
        except subprocess.TimeoutExpired:
            ending = f"the limit of {SECONDS} s"
        finally:
            # Its own children would keep their memory on the GPU.
            with contextlib.suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)
    text, found = log.read_text(errors="replace"), json.loads(result.read_text()) if result.exists() else {"text": ""}
    problems = sorted(set(FALLBACK.findall(text))) if name != "tests" else []
    if ending or "status" not in found:
        problems.append(f"It ended with {ending or 'no result'}. The end of {log.name}:\n\n```\n{text[-1500:]}\n```")
    if problems:
        found = {"status": "failed", "text": "\n\n".join([found["text"], *problems]).strip()}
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

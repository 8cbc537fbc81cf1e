"""Everything that has to be seen on a GPU, without a network. It writes one report.

python -m benchmarks.gpu_check [--parts NAME ...] [--output FOLDER]

Each part is a process of its own, with a limit of 8 minutes. The report keeps the parts of earlier calls.
The exit code is 0 only if every part that was asked for passed: one that was skipped has shown nothing.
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
from importlib.metadata import version
from importlib.util import find_spec
from pathlib import Path

import psutil
import torch

PROJECT = Path(__file__).parents[2]
# Each one's module, and its arguments.
PARTS = {
    "tests": ["tests"],
    "pocket": ["pocket"],
    "recipe": ["recipe", "own"],
    "recipe_vllm": ["recipe", "vllm"],
    "memory": ["memory"],
    "iteration": ["iteration", "own"],
    "baseline": ["iteration", "baseline"],
    "vllm": ["iteration", "vllm"],
    "deepspeed": ["iteration", "deepspeed"],
}
SECONDS = 470
# A run survives these, slowly or wrongly, so here they count as faults.
FALLBACK = re.compile(
    "(?:CUDA graphs are not used|FlexAttention is not used|Prefixes are not|Replies do not join"
    "|vLLM's log-probabilities differ|vLLM runs without prefix caching).*"
)
OFFLINE = dict(HF_HUB_OFFLINE="1", HF_HUB_DISABLE_TELEMETRY="1", VLLM_NO_USAGE_STATS="1", DO_NOT_TRACK="1")
LOOPBACK = dict(GLOO_SOCKET_IFNAME="lo", VLLM_HOST_IP="127.0.0.1")
VLLM_ON_A_CPU = dict(VLLM_TARGET_DEVICE="cpu", TORCH_COMPILE_DISABLE="1", VLLM_CPU_OMP_THREADS_BIND="nobind")


def run_process(command: list[str], log: Path, own_variables: dict[str, str]) -> str | None:
    """Return how it ended, if that was badly."""
    paths = os.pathsep.join(filter(None, [str(PROJECT), os.environ.get("PYTHONPATH")]))
    variables = os.environ | OFFLINE | LOOPBACK | own_variables | {"PYTHONPATH": paths}
    with log.open("w") as output:
        process = subprocess.Popen(command, process_group=0, cwd=PROJECT, env=variables, stdout=output, stderr=output)
        try:
            return f"exit code {process.returncode}" if process.wait(SECONDS) else None
        except subprocess.TimeoutExpired:
            # A launcher's ranks have process groups of their own.
            for child in psutil.Process(process.pid).children(recursive=True):
                with contextlib.suppress(psutil.NoSuchProcess):
                    child.kill()
            return f"the limit of {SECONDS} s"
        finally:
            # Its own children would keep their memory on the GPU.
            with contextlib.suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)


def run_part(name: str, size: str, folder: Path) -> str:
    """Write the part's log and its result, and return its status."""
    module, *arguments = PARTS[name]
    result = folder / f"{name}.json"
    log = folder / f"{name}.log"
    result.unlink(missing_ok=True)
    start = time.perf_counter()
    command = [sys.executable, "-m", f"benchmarks.gpu_check.{module}", size, str(result), *arguments]
    ending = run_process(command, log, VLLM_ON_A_CPU if "vllm" in arguments and not torch.cuda.device_count() else {})
    text = log.read_text(errors="replace")
    found = json.loads(result.read_text()) if result.exists() else {"text": ""}
    problems = sorted(set(FALLBACK.findall(text))) if name != "tests" else []
    if ending or "status" not in found:
        problems.append(f"It ended with {ending or 'no result'}. The end of {log.name}:\n\n```\n{text[-1500:]}\n```")
    if problems:
        found = {"status": "failed", "text": "\n\n".join([found["text"], *problems]).strip()}
    result.write_text(json.dumps(found | {"seconds": round(time.perf_counter() - start), "size": size}))
    return found["status"]


def verdict(statuses: dict[str, str]) -> str:
    missing = [f"{name} ({statuses.get(name, 'not run')})" for name in PARTS if statuses.get(name) != "passed"]
    return f"**The check is not passed**: {', '.join(missing)}." if missing else "**All parts passed.**"


def write_report(folder: Path, machine: str) -> str:
    paths = {name: folder / f"{name}.json" for name in PARTS}
    parts = {name: json.loads(path.read_text()) for name, path in paths.items() if path.exists()}
    sections = ["# GPU check", machine, verdict({name: part["status"] for name, part in parts.items()})]
    for name, part in parts.items():
        sections.append(f"## {name}: {part['status']} ({part['size']} size, {part['seconds']} s)\n\n{part['text']}")
    report = "\n\n".join(sections) + "\n"
    (folder / "report.md").write_text(report)
    return report


def describe_machine() -> str:
    gpus = torch.cuda.device_count()
    device = f"{gpus} x {torch.cuda.get_device_name()}" if gpus else "No GPU: this is a rehearsal on a CPU"
    installed = [name for name in ("torch", "transformers", "trl", "deepspeed", "vllm") if find_spec(name)]
    return f"{device}, with {', '.join(f'{name} {version(name)}' for name in installed)}."


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--parts", nargs="+", choices=list(PARTS), default=list(PARTS))
    parser.add_argument("--size", choices=("full", "tiny"), help="full if there is a GPU")
    parser.add_argument("--output", type=Path, default=Path("outputs/gpu-check"))
    options = parser.parse_args()
    size = options.size or ("full" if torch.cuda.device_count() else "tiny")
    folder = options.output.absolute()
    folder.mkdir(parents=True, exist_ok=True)
    statuses = []
    for name in options.parts:
        statuses.append(run_part(name, size, folder))
        print(f"{name}: {statuses[-1]}", flush=True)
        report = write_report(folder, describe_machine())
    print(f"\n{report}\nThis is {folder / 'report.md'}.")
    sys.exit(set(statuses) != {"passed"})


if __name__ == "__main__":
    main()

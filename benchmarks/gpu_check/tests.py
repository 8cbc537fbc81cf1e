"""The tests that need a GPU and no download. Without one, those of the same code that run on a CPU."""

import os
import subprocess
import sys
from importlib.util import find_spec

from benchmarks.gpu_check.parts import ON_GPU, finish

if not find_spec("pytest"):
    finish("skipped", "pytest is not installed.")
else:
    chosen = (
        ["tests/test_gpu.py", "-k", "not (babyai or two_gpus)"]
        if ON_GPU
        else ["tests/models", "-k", "recorded or flex"]
    )
    variables = os.environ | ({"TRL_AGENTS_TEST_GPU": "1"} if ON_GPU else {})
    command = [sys.executable, "-m", "pytest", "-q", "--tb=short", "-p", "no:cacheprovider", *chosen]
    done = subprocess.run(command, env=variables, capture_output=True, text=True)
    print(done.stdout, done.stderr)
    summary = done.stdout.rpartition("short test summary info")[2].strip("=\n ")[-1500:]
    finish("failed" if done.returncode else "passed", f"```\n{summary}\n```")

"""`accelerate launch` with the project's own config files, on loopback."""

import contextlib
import os
import socket
import subprocess
import sys
from pathlib import Path

import psutil
import pytest

from tests.conftest import needs

PROJECT = Path(__file__).parents[2]
ON_GPU = bool(os.environ.get("TRL_AGENTS_TEST_GPU"))


def free_port():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return probe.getsockname()[1]


def launch(config, *arguments, ranks=2, cwd=PROJECT, timeout=900, check=True, env=(), flags=()):
    """Run to the end and return the exit code and the output. `config` names a file of accelerate_configs/."""
    if sys.platform != "linux":
        pytest.skip("names Linux's loopback interface")
    paths = [str(PROJECT), *filter(None, [os.environ.get("PYTHONPATH")])]
    variables = dict(env, GLOO_SOCKET_IFNAME="lo", OMP_NUM_THREADS="1")
    if config.startswith(("zero", "multi_node")):
        needs("deepspeed")
        if not ON_GPU:
            arguments = ("-m", "tests.ranks.without_building", *arguments)
            variables["DS_ACCELERATOR"] = "cpu"
    command = [sys.executable, "-m", "accelerate.commands.launch"]
    command += ["--config_file", PROJECT / f"accelerate_configs/{config}.yaml", "--num_machines", 1]
    command += ["--num_processes", ranks, "--main_process_ip", "127.0.0.1", "--main_process_port", free_port()]
    # Runs that are compared with one process are in fp32.
    if config == "multi_gpu":
        command += ["--mixed_precision", "no"]
    command += flags
    variables["PYTHONPATH"] = os.pathsep.join(paths)
    with subprocess.Popen(
        list(map(str, [*command, *arguments])),
        cwd=cwd,
        env={k: v for k, v in os.environ.items() if not k.startswith("ACCELERATE_")} | variables,
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
    ) as launcher:
        try:
            output, _ = launcher.communicate(timeout=timeout)
        finally:
            with contextlib.suppress(psutil.Error):
                for process in [*psutil.Process(launcher.pid).children(recursive=True), launcher]:
                    process.kill()
    assert not check or launcher.returncode == 0, output[-6000:]
    return launcher.returncode, output

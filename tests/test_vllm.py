"""Training with the real vLLM and SmolLM2-135M-Instruct. `make test-vllm` runs this on a CPU."""

import contextlib
import json
import os
import signal
import subprocess
import sys
import time
import urllib.request

import pytest
import torch

from tests.ranks.launching import ON_GPU, free_port, launch
from tests.vllm_run import MODEL
from trl_agents import load_rollouts
from trl_agents.evaluation import Evaluation

pytestmark = pytest.mark.vllm

VARIABLES = dict(VLLM_NO_USAGE_STATS="1", DO_NOT_TRACK="1", VLLM_HOST_IP="127.0.0.1", GLOO_SOCKET_IFNAME="lo")
if not ON_GPU:
    VARIABLES |= dict(VLLM_TARGET_DEVICE="cpu", TORCH_COMPILE_DISABLE="1", VLLM_CPU_OMP_THREADS_BIND="nobind")
ALONE = "single_gpu" if ON_GPU else "cpu"


def run(folder, *arguments, config=ALONE, ranks=1):
    if ON_GPU and torch.cuda.device_count() < ranks + (len(arguments) > 1):
        pytest.skip("needs a second GPU")
    _, output = launch(config, "-m", "tests.vllm_run", folder, *arguments, ranks=ranks, env=VARIABLES)
    seen = json.loads((folder / "seen-0.json").read_text())
    gaps = [line["sampling/logp_gap/mean"] for line in seen["log"] if "success_rate" in line]
    print("gaps before and after an update:", gaps)
    assert seen["caching"] and seen["syncs"] == 1 and seen["stopped"].rstrip().endswith("</action>")
    return gaps, "differ from the trainer's" in output


@pytest.mark.parametrize(("kind", "config", "ranks"), [("full", ALONE, 1), ("lora", ALONE, 1), ("lora", "zero3", 2)])
def test_an_update_reaches_the_colocated_sampler(tmp_path, kind, config, ranks):
    gaps, warned = run(tmp_path, kind, config=config, ranks=ranks)
    assert max(gaps) < 0.1 and not warned


def test_small_updates_of_an_adapter_reach_the_sampler(tmp_path):
    launch(ALONE, "-m", "tests.vllm_run", tmp_path, "lora-small", ranks=1, env=VARIABLES)
    shares = json.loads((tmp_path / "shares.json").read_text())
    print("shares of the adapter's change that arrive:", shares)
    assert 0.95 < shares["ours"] < 1.05 and shares["nearest"] < 0.5


@pytest.mark.parametrize("kind", ["full-unsynced", "lora-unsynced"])
def test_the_same_update_shows_as_drift_if_it_is_not_sent(tmp_path, kind):
    (before, after), warned = run(tmp_path, kind)
    assert before < 0.1 and after > 0.5 and warned


@pytest.mark.parametrize("kind", ["full", "lora"])
def test_an_evaluation_with_vllm_has_the_replies_of_the_saved_agent(tmp_path, kind):
    launch(ALONE, "-m", "tests.vllm_run", tmp_path, f"{kind}-evaluation", ranks=1, env=VARIABLES)
    ours, theirs = (list(load_rollouts(tmp_path / name)["completion"]) for name in ("own", "vllm"))
    assert Evaluation.load(tmp_path / "vllm").setup["use_vllm"] and all(ours) and ours == theirs
    # The saved weights are not the base model's.
    assert ours != list(load_rollouts(tmp_path / "base")["completion"])


@pytest.fixture
def server(tmp_path):
    port = free_port()
    command = [
        sys.executable,
        "-m",
        "vllm.entrypoints.cli.main",
        "serve",
        MODEL,
        "--host",
        "127.0.0.1",
        "--port",
        port,
    ]
    command += ["--logprobs-mode", "processed_logprobs", "--max-model-len", 512, "--gpu-memory-utilization", 0.1]
    variables = os.environ | VARIABLES | {"VLLM_SERVER_DEV_MODE": "1"}
    if ON_GPU:
        command += ["--weight-transfer-config", '{"backend": "nccl"}']
        variables["CUDA_VISIBLE_DEVICES"] = str(torch.cuda.device_count() - 1)
    with (tmp_path / "server.log").open("w") as log:
        process = subprocess.Popen(list(map(str, command)), env=variables, stdout=log, stderr=log, process_group=0)
    try:
        for _ in range(600):
            assert process.poll() is None, (tmp_path / "server.log").read_text()[-4000:]
            with contextlib.suppress(OSError), urllib.request.urlopen(f"http://127.0.0.1:{port}/health", timeout=1):
                break
            time.sleep(1)
        yield f"http://127.0.0.1:{port}"
    finally:
        with contextlib.suppress(ProcessLookupError):
            os.killpg(process.pid, signal.SIGKILL)
        process.wait()


def test_a_server_samples_the_replies(tmp_path, server):
    """Sending it weights takes NCCL, so on a CPU that part is left out, and the server falls behind."""
    (before, after), warned = run(tmp_path / "out", "full", server)
    assert before < 0.1 and (after < 0.1) == ON_GPU != warned

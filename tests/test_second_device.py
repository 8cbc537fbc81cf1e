"""Every trainer on a simulated second device, where a tensor that was left on the CPU is an error."""

import json
import subprocess
import sys
from pathlib import Path

from benchmarks.gpu_check.__main__ import FALLBACK


def test_every_trainer_runs_there_with_its_shortcuts(tmp_path):
    command = [sys.executable, "-m", "tests.second_device_runs", tmp_path]
    done = subprocess.run(command, cwd=Path(__file__).parents[1], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    outcomes = json.loads((tmp_path / "outcomes.json").read_text())
    assert "on the same device" in outcomes.pop("misplaced_tensor")
    assert len(outcomes) == 5
    for name, outcome in outcomes.items():
        assert outcome == {"on the device": True, "learnt": True, "shortcuts": True}, f"{name}: {outcome}"
    # The start-up checks take a misplaced tensor for a model's quirk, and only fall back.
    assert not FALLBACK.findall(done.stdout + done.stderr)

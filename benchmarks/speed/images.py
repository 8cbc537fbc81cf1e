"""What computing each distinct frame and token once saves, with SmolVLM-256M."""

import tempfile
from unittest.mock import patch

from transformers import PrinterCallback

from benchmarks.signposts import MODEL, Signposts, tasks
from benchmarks.speed.measuring import measured
from trl_agents import ShadowConfig, ShadowTrainer, load_rollouts
from trl_agents.models import vision

SETTINGS = dict(action_mode="choose", temperature=4.0, history_length=2, use_adaptive_entropy=False, entropy_coef=0.1)
SETTINGS |= dict(tasks_per_rollout=2, num_generations=8, updates_per_rollout=1, max_rollouts=1, max_packed_tokens=1024)


def _rollout_and_update(share_prefixes, cache_bytes):
    with tempfile.TemporaryDirectory() as folder, patch.object(vision, "CACHE_BYTES", cache_bytes):
        config = ShadowConfig(folder, share_prefixes=share_prefixes, save_strategy="no", disable_tqdm=True, **SETTINGS)
        trainer = ShadowTrainer(MODEL, config, tasks("train"), environment_factory=Signposts)
        trainer.remove_callback(PrinterCallback)
        # The start-up check is made once in a run, and is no part of a rollout.
        trainer.player.examine_model()
        frames = []
        trainer.model.model.vision_model.register_forward_hook(lambda *_: frames.append(1))
        with measured(trainer.model) as cost:
            trainer.train()
        return cost, len(frames), list(load_rollouts(folder)["action"])


def repeated_frames(_):
    """A rollout of 2 tasks of 8 episodes, and its update. The baseline still computes a frame once in each pass."""
    ours, our_frames, our_actions = _rollout_and_update(True, vision.CACHE_BYTES)
    print(f"  ours:     {ours.cpu_seconds:.0f} CPU-seconds, {ours.tokens:,} tokens, {our_frames} frames", flush=True)
    plain, frames, actions = _rollout_and_update(False, 0)
    assert actions == our_actions
    print(f"  baseline: {plain.cpu_seconds:.0f} CPU-seconds, {plain.tokens:,} tokens, {frames} frames")
    print(f"  {plain.cpu_seconds / ours.cpu_seconds:.1f} times as fast, over {len(actions)} steps")

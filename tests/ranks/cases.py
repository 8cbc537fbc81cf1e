"""Short runs, made once in one process and once on each kind of several."""

import gc
import sys
from pathlib import Path

import torch
from peft import LoraConfig

from tests.harness.playing import asking, said
from tests.ranks.launching import ON_GPU
from tests.ranks.own_base import check_own_base
from tests.ranks.zero_defaults import change_zero_defaults
from tests.sighted import PictureCorridor
from tests.tiny import (
    PLAIN_SGD,
    make_imitation_trainer,
    make_ppo_trainer,
    make_ricol_trainer,
    make_trainer,
    patchy_critic,
    weights,
)
from tests.worlds import GuidedCorridor, corridor_tasks
from trl_agents import HalfSolvedSampler, ShadowConfig, collect_episodes
from trl_agents.envs import Harness
from trl_agents.reflection import LocalCritic
from trl_agents.trainers.trl_seam import sharding

# Nine episodes do not divide between two ranks, and one evaluation task leaves a rank with nothing to play.
CASES = {
    "choose": dict(action_mode="choose"),
    "choose-lora": dict(action_mode="choose", gradient_checkpointing=True),
    "generate": dict(action_mode="generate", gradient_checkpointing=True),
    "generate-lora-idle-rank": dict(
        action_mode="generate", updates_per_rollout=None, samples_per_update=1, max_steps=2
    ),
    "last-layer-two-rollouts": dict(trainable_layers=1, updates_per_rollout=1, max_rollouts=2),
    "trained-twice": dict(updates_per_rollout=1, gradient_checkpointing=True),
    "two-passes": dict(updates_per_rollout=1, num_iterations=2),
    "trl-rewards": dict(updates_per_rollout=1, max_rollouts=2, log_completions=True),
    "ricol": dict(learning_rate=1.0),
    "ricol-start": dict(learning_rate=1.0, teacher="start", updates_per_rollout=1, max_rollouts=2),
    "imitation": dict(num_generations=1),
    "imitation-lora": dict(num_generations=1),
    "chosen-exploration": dict(temperature=ShadowConfig.temperature, history_length=ShadowConfig.history_length),
    "ppo": dict(max_rollouts=2, tasks_per_rollout=7, num_generations=1),
    "ppo-lora-separate": dict(action_mode="generate", max_rollouts=2, value_learning_rate=1e-3),
    "joint-picking-tasks": dict(max_rollouts=2, dynamic_sampling=True, max_sampling_rounds=2, max_critic_steps=1),
    "joint-generate": dict(action_mode="generate", hindsight_weight=1.0, critic_scope="failed_episodes"),
    "images": dict(max_rollouts=2, prompt_style="brief", max_episode_steps=2, history_length=0),
    "images-tower": dict(train_vision_tower=True, prompt_style="brief", max_episode_steps=2, history_length=0),
    "harness": dict(action_mode="tool", history_length=None, max_completion_length=4, temperature=1.0),
    "ricol-lora-one-episode": dict(learning_rate=5.0, tasks_per_rollout=1, num_generations=1),
}
# The launch that runs the cases runs these again in bf16. Rounding cannot change the episodes of imitation.
IN_BF16 = ("imitation-lora", "generate")
METRICS = ("loss", "kl", "entropy", "eval_score", "eval_episode_length", "before_score", "turns")


def where_it_ended(completions, environments, log_metric, log_extra, **_):
    """Runs on the rank that played the episodes."""
    for chat in completions:
        log_metric("turns", len(chat))
    log_extra("position", [corridor.position for corridor in environments])
    return [corridor.position for corridor in environments]


def group_size(episodes):
    """Gets whole groups."""
    return [sum(other.group == one.group for other in episodes) for one in episodes]


def two_calls(base_url, api_key, length):
    ask = asking(base_url, api_key)
    return sum(ask(f"Walk {length}.", said(ask(f"Walk {length}.")), "Again.").encode()) % 3


class SometimesDrawn(PictureCorridor):
    """So that some passes have several images, some one and some none."""

    def _drawn(self, step):
        return step if self.length == 2 else super()._drawn(step)


def build(folder, case, model, **changes):
    """`model` is a folder, so that ZeRO-3 shards it as it is loaded."""
    lora = LoraConfig(r=4, lora_alpha=32, task_type="CAUSAL_LM") if "lora" in case else None
    settings = dict(tasks_per_rollout=3, num_generations=3, per_device_train_batch_size=2, updates_per_rollout=2)
    settings |= PLAIN_SGD | dict(use_cpu=not ON_GPU, bf16=False, ddp_timeout=120) | CASES[case] | changes
    options = {"model": model, "peft_config": lora, "eval_dataset": corridor_tasks([2])}
    if case.startswith("images"):
        options |= {"model": f"{model}/seeing", "processing_class": None}
        options["environment_factory"] = SometimesDrawn
    if case == "harness":
        options["environment_factory"] = Harness(two_calls)
    if case.startswith("ricol"):
        critic = (lambda requests: ["HINT"] * len(requests)) if "one-episode" in case else patchy_critic
        return make_ricol_trainer(folder, critic, options, **settings)
    if case.startswith("ppo"):
        return make_ppo_trainer(folder, options | {"value_model": model if "separate" in case else None}, **settings)
    if case.startswith("joint"):
        options |= {"critic": patchy_critic, "task_sampler": HalfSolvedSampler() if "picking" in case else None}
    if case == "trl-rewards":
        options["reward_funcs"] = [where_it_ended, group_size]
    if case.startswith("imitation"):
        shown = collect_episodes("expert", GuidedCorridor, corridor_tasks(), random_action_rate=0.3)
        return make_imitation_trainer(folder, shown, options, **settings)
    if case == "chosen-exploration":
        return make_trainer(folder, options, entropy_target=1.0, **settings)
    return make_trainer(folder, options, beta=0.5, entropy_coef=0.1, **settings)


def whole_weights(trainer):
    with trainer.gathered_model() as model:
        return weights(model).cpu()


def run_case(folder, case, model, **changes):
    trainer = build(folder / case, case, model, **changes)
    logged, before = trainer.evaluate(metric_key_prefix="before"), whole_weights(trainer)
    trainer.train()
    if case == "trained-twice":
        trainer.train()
    trainer.save_model()
    logged |= trainer.state.log_history[1] | trainer.evaluate()
    after = whole_weights(trainer)
    # In bf16, ZeRO-2 rounds the weights when training begins, which is no part of the update.
    return trainer, after - before.to(after.dtype), {name: logged.get(name, 0) for name in METRICS}


def check_engine(trainer, kind):
    assert torch.distributed.get_world_size() == 2
    engine, largest = trainer.model_wrapped, max(trainer.model.parameters(), key=lambda p: getattr(p, "ds_numel", 0))
    if kind == "multi_gpu":
        assert type(engine).__name__ == "DistributedDataParallel"
        return
    assert type(engine).__name__ == "DeepSpeedEngine"
    assert engine.zero_optimization_stage() == (2 if kind == "zero2" else 3)
    assert kind == "zero2" or 2 * largest.ds_tensor.numel() == largest.ds_numel
    assert engine.zero_cpu_offload() == (kind == "zero3_offload")
    if kind != "zero2":
        from deepspeed.utils import get_z3_leaf_modules

        for model in filter(None, [trainer.model, trainer.ref_model]):
            layers = get_z3_leaf_modules(model)
            assert [type(layer).__name__ for layer in layers].count("LlamaDecoderLayer") == 2
            assert not any(part._forward_pre_hooks for layer in layers for part in layer.mlp.modules())


def run_in_bf16(folder, case, model, kind):
    trainer, change, metrics = run_case(folder, case, model, bf16=True)
    check_engine(trainer, kind)
    assert trainer.accelerator.mixed_precision == "bf16"
    assert kind == "multi_gpu" or trainer.model.dtype == torch.bfloat16
    torch.save((change, metrics), folder / case / f"result-{torch.distributed.get_rank()}.pt")


def count_gatherings(folder, model):
    from unittest.mock import patch

    import deepspeed

    trainer = build(folder / "counted", "ricol", model, max_rollouts=2)
    with patch.object(deepspeed.zero, "GatheredParameters", wraps=deepspeed.zero.GatheredParameters) as gathering:
        trainer.train()
    assert gathering.call_count == 2
    coordinator = trainer.model_wrapped.optimizer.parameter_offload.get_param_coordinator()
    with trainer.gathered_model():
        pass
    assert coordinator.is_complete_trace()
    # Made while ZeRO-3 is in force, and called by one rank alone.
    critic = LocalCritic(model, max_new_tokens=2)
    assert torch.distributed.get_rank() or critic.replies([[{"role": "user", "content": "Hello"}]])[0]


if __name__ == "__main__":
    kind, folder, model, *cases = sys.argv[1:]
    if kind == "zero3":
        change_zero_defaults(param_persistence_threshold=0, max_reuse_distance=0)
    gc.freeze()
    for case in cases:
        # Without checkpointing, these stand for a model that is too large to be kept whole.
        is_large = case in ("choose", "generate-lora-idle-rank", "last-layer-two-rollouts", "images", "images-tower")
        sharding.MOST_WEIGHTS_KEPT_WHOLE = 0 if is_large else 10**9
        trainer, change, metrics = run_case(Path(folder), case, model)
        check_engine(trainer, kind)
        if kind == "zero3":
            is_whole = not (is_large or CASES[case].get("gradient_checkpointing"))
            for one in filter(None, [trainer.model, trainer.ref_model]):
                assert {parameter.ds_persist for parameter in one.parameters()} == {is_whole}
        if torch.distributed.get_rank() == 1:
            torch.save((change, metrics), Path(folder, case, "result.pt"))
    for case in IN_BF16 if set(IN_BF16) <= set(cases) else ():
        run_in_bf16(Path(folder, "bf16"), case, model, kind)
    if kind == "zero3":
        count_gatherings(Path(folder), model)
        check_own_base(Path(folder, "own-base"))
    torch.distributed.barrier()
    torch.distributed.destroy_process_group()

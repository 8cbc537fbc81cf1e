import inspect
from dataclasses import fields, replace

import pytest
from trl import TrlParser

from trl_agents import ShadowConfig
from trl_agents._utils.hardware import has_accelerator
from trl_agents.credit import assign_credit
from trl_agents.credit.lookup import make_settings


@pytest.mark.parametrize(
    "setting",
    [
        {"loss_type": "dr_grpo"},
        {"top_p": 0.9},
        {"auto_find_batch_size": True},
        {"max_tool_calling_iterations": -1},
        {"cast_lm_head_to_fp32": True},
        {"mask_truncated_completions": True},
        {"sync_ref_model": True},
        {"use_vllm": True, "action_mode": "choose"},
        {"vllm_max_model_length": 100, "use_vllm": True},
        {"average_tokens_across_devices": False},
        {"scale_rewards": "batch"},
        {"action_mode": "pick"},
        {"credit_method": "ppo"},
        {"num_generations": 1},
        {"max_steps": 0},
        {"max_rollouts": 0},
        {"temperature": 0},
        {"gamma": 2},
        {"history_length": -1},
        {"samples_per_update": 8, "updates_per_rollout": 2},
    ],
)
def test_a_setting_that_cannot_work_is_refused_by_name(tmp_path, setting):
    with pytest.raises(ValueError, match=f"`{next(iter(setting))}`"):
        ShadowConfig(str(tmp_path), **setting)


def test_the_launcher_can_rule_out_a_gpu(monkeypatch):
    monkeypatch.setattr("torch.accelerator.is_available", lambda: True)
    monkeypatch.delenv("ACCELERATE_USE_CPU", raising=False)
    assert has_accelerator()
    monkeypatch.setenv("ACCELERATE_USE_CPU", "true")
    assert not has_accelerator()


def test_no_sizes_need_to_divide_each_other(tmp_path):
    sizes = dict(num_generations=7, per_device_train_batch_size=3, tasks_per_rollout=5, num_generations_eval=11)
    config = ShadowConfig(str(tmp_path), eval_strategy="steps", **sizes)
    assert {name: getattr(config, name) for name in sizes} == sizes


def test_a_config_can_be_copied_and_parsed(tmp_path):
    (parsed,) = TrlParser(ShadowConfig).parse_args_and_config(["--output_dir", str(tmp_path), "--gamma", "0.5"])
    assert parsed.to_dict() == replace(ShadowConfig(str(tmp_path)), gamma=0.5).to_dict()


def test_assign_credit_has_the_trainers_defaults(tmp_path):
    settings, parameters = ShadowConfig(str(tmp_path)).credit_settings(), inspect.signature(assign_credit).parameters
    shared = [field.name for field in fields(settings) if field.name != "options"]
    assert settings == make_settings(**{name: parameters[name].default for name in shared})

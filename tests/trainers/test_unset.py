"""None is unset. The user's config keeps it, and so does every copy, whatever a trainer has chosen."""

import copy
import json
import pickle
from dataclasses import fields, replace
from functools import partial

import pytest
import yaml
from peft import LoraConfig
from transformers import HfArgumentParser
from trl import TrlParser

from tests.tiny import make_trainer, tiny_model, tiny_tokenizer
from tests.worlds import Corridor, corridor_tasks
from trl_agents import ImitationConfig, PPOConfig, RICOLConfig, ShadowConfig, ShadowTrainer

SHORT = dict(max_rollouts=1, max_episode_steps=2, disable_tqdm=True, save_strategy="no")


def trainer_of(config, model=None, **options):
    parts = dict(environment_factory=Corridor, processing_class=tiny_tokenizer()) | options
    return ShadowTrainer(model or tiny_model(num_hidden_layers=1), config, corridor_tasks(), **parts)


def through_json(config):
    return HfArgumentParser(type(config)).parse_dict(json.loads(config.to_json_string()))[0]


def through_yaml(config):
    return type(config)(**yaml.safe_load(yaml.safe_dump(config.to_dict())))


def through_pickle(config):
    return pickle.loads(pickle.dumps(config))


def values(config):
    return copy.deepcopy({setting.name: getattr(config, setting.name) for setting in fields(config)})


def scaled(episodes, settings, factor=1, way="up"):
    return [factor * episode.total_reward for episode in episodes for _ in episode.steps]


@pytest.mark.parametrize("carry", [through_json, through_yaml, through_pickle, replace, copy.deepcopy])
@pytest.mark.parametrize("config_class", [ShadowConfig, RICOLConfig, PPOConfig, ImitationConfig])
def test_a_copy_has_the_same_settings_and_none_that_belong_to_this_machine(config_class, carry):
    best = dict(eval_strategy="steps", save_strategy="best")
    config = config_class("out", model_init_kwargs={"dtype": "bfloat16", "cache_dir": "models"}, **best)
    again = carry(config)
    assert values(again) == values(config)
    assert (again.learning_rate, again.history_length, again.metric_for_best_model) == (None, None, None)
    assert (again.use_cpu, again.bf16, again.gradient_checkpointing) == (False, None, None)


def test_a_trainer_never_writes_to_what_it_is_given(tmp_path, saved_model, monkeypatch):
    monkeypatch.chdir(tmp_path)
    plateau = dict(
        lr_scheduler_type="reduce_lr_on_plateau", lr_scheduler_kwargs={"patience": 3}, eval_strategy="steps"
    )
    config = ShadowConfig("out", model_init_kwargs={"dtype": "float32"}, hub_token="hf_x", **SHORT | plateau)
    adapter = LoraConfig(target_modules="all-linear")
    before = values(config), copy.deepcopy(adapter)
    trainer = trainer_of(config, saved_model, peft_config=adapter, eval_dataset=corridor_tasks([4]))
    trainer.train()
    trainer.train()
    assert (values(config), adapter) == before
    assert (trainer.args.learning_rate, trainer.args.max_rollouts, trainer.args.gamma) == (6e-3, 2, 0.95)


@pytest.mark.parametrize("take", [lambda trainer: trainer.args, lambda trainer: through_pickle(trainer.args)])
def test_what_was_chosen_for_one_model_is_chosen_anew_for_another(tmp_path, take):
    small = trainer_of(ShadowConfig(str(tmp_path), **SHORT))
    small.args.temperature = 7.0
    large = trainer_of(take(small), tiny_model(hidden_size=128, intermediate_size=512))
    assert (small.args.learning_rate, large.args.learning_rate, large.args.temperature) == (1e-3, 5e-4, 7)


@pytest.mark.parametrize("config_class", [ShadowConfig, RICOLConfig, PPOConfig, ImitationConfig])
def test_none_is_the_default_of_every_setting_that_it_means_nothing_else_for(config_class):
    names = [one.name for one in fields(config_class) if one.name != "output_dir" and "clip_max" not in one.name]
    assert values(config_class("out", **dict.fromkeys(names))) == values(config_class("out"))


def test_flags_that_are_absent_stay_unset():
    (parsed,) = TrlParser(ShadowConfig).parse_args_and_config(["--output_dir", "x", "--temperature", "1.0"])
    assert (parsed.action_mode, parsed.learning_rate, parsed.temperature) == (None, None, 1.0)


def test_a_setting_that_is_unset_again_gets_its_chosen_value_back(tmp_path):
    trainer = make_trainer(tmp_path)
    trainer.args.learning_rate = None
    trainer.evaluate()
    assert trainer.args.learning_rate == 1e-3


def test_a_credit_method_comes_back_whole_or_is_refused(tmp_path):
    config = ShadowConfig("out", credit_method=scaled, credit_options={"way": "down"})
    assert through_json(config).credit_settings() == config.credit_settings()
    with pytest.raises(ValueError, match=r"`credit_method` .* was not saved in full"):
        through_json(ShadowConfig("out", credit_method=partial(scaled, factor=2)))
    assert through_pickle(ShadowConfig("out", credit_method=partial(scaled, factor=2))).credit_method.function.keywords
    trainer = make_trainer(tmp_path, credit_method=scaled, credit_options={"way": "down"})
    with pytest.raises(ValueError, match=r"`credit_options` .* was not saved in full"):
        through_json(trainer.args)

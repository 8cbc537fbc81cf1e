"""`trl-agents train`: a run that a YAML file or flags describe, as with `trl grpo`."""

import argparse
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import trl_agents
from trl_agents._utils.checks import check_choice
from trl_agents._utils.references import import_object
from trl_agents._utils.texts import printable
from trl_agents.cli.environments import ENVIRONMENT_HELP, load_reward_func, make_factory
from trl_agents.cli.logs import json_object
from trl_agents.envs.suite import Suite
from trl_agents.trainers.options import option

_TRAINERS = {"shadow": "ShadowTrainer", "ricol": "RICOLTrainer", "ppo": "PPOTrainer"}
_CODE = ("prompt_builder", "action_parser", "state_key", "critic")


@dataclass
class TrainOptions:
    """The trainer's arguments that a script would pass. Code is named as FILE.py:NAME or MODULE:NAME."""

    trainer: str = option("shadow", ", ".join(_TRAINERS) + ".")
    environment: str | None = option(None, ENVIRONMENT_HELP + ".")
    environment_options: dict[str, Any] | str | None = option(
        None, "The suite's or factory's arguments. As a flag, in JSON."
    )
    tools: list[str] | None = option(None, "Functions for the model to call, each as FILE.py:NAME.")
    reward_funcs: list[str] | None = option(None, "Each as FILE.py:NAME, a dotted path, or a name in `trl.rewards`.")
    reward_model_name_or_path: str | None = option(None, "A reward model, which comes before the functions.")
    tasks: str | None = option(
        None, "A file of task rows, as Parquet, JSON Lines, JSON or CSV. Defaults to the suite's own tasks."
    )
    validation_tasks: str | None = option(None, "A file of validation tasks, for `eval_strategy`.")
    prompt_builder: str | None = option(None, "As FILE.py:NAME.")
    action_parser: str | None = option(None, "As FILE.py:NAME.")
    state_key: str | None = option(None, "As FILE.py:NAME.")
    critic: str | None = option(None, "A critic, or a class that makes one without arguments, as FILE.py:NAME.")


def add_command(commands: Any) -> None:
    # The flags are the configs' fields, and importing those needs torch. An unusable prefix makes this parser pass all
    # flags through.
    parser = commands.add_parser(
        "train", help="train from a YAML file or flags, like `trl grpo`", add_help=False, prefix_chars="\0"
    )
    parser.add_argument("flags", nargs="*")
    parser.set_defaults(run=run)


def run(command: argparse.Namespace) -> None:
    from trl import DatasetMixtureConfig, ModelConfig, ScriptArguments, get_peft_config

    from trl_agents.recipes.parsing import SettingsParser
    from trl_agents.recipes.presets import model_init_kwargs, refuse_lora_settings, use_all_cores

    trainer_class = _trainer_class(command.flags)
    classes = (TrainOptions, ScriptArguments, DatasetMixtureConfig, trainer_class.config_class, ModelConfig)
    parser = SettingsParser(classes, prog="trl-agents train")
    from_file, given = parser.read(command.flags)
    for name in ("model_name_or_path", "output_dir"):
        if not given.get(name):
            raise ValueError(f"`{name}` is not set. Put it in the file of `--config FILE.yaml`, or pass `--{name}`.")
    if not given.get("use_peft"):
        refuse_lora_settings(given)
    options, script, mixture, config, model = parser.instances(from_file, command.flags)
    config.model_init_kwargs = model_init_kwargs(model) | (config.model_init_kwargs or {})
    if config.hardware_defaults()["use_cpu"]:
        use_all_cores()

    code = _code(options)
    train_tasks, validation_tasks = _tasks(options, script, mixture, code["environment_factory"], config)
    trainer = trainer_class(
        model.model_name_or_path, config, train_tasks, validation_tasks, peft_config=get_peft_config(model), **code
    )
    trainer.train()
    trainer.save_locally()
    if config.push_to_hub:
        trainer.push_to_hub(dataset_name=script.dataset_name)
    if trainer.is_world_process_zero():
        print(printable(f"The model is in {trainer.args.output_dir}."), flush=True)


def _trainer_class(flags: list[str]) -> Any:
    """Return the selected trainer class. It is parsed first, because it determines which other settings exist."""
    from trl_agents.recipes.parsing import read_yaml

    parser = argparse.ArgumentParser("trl-agents train", add_help=False, allow_abbrev=False)
    parser.add_argument("--config", type=Path)
    parser.add_argument("--trainer")
    first = parser.parse_known_args(flags)[0]
    name = first.trainer or (read_yaml(first.config)[0] if first.config else {}).get("trainer", "shadow")
    check_choice("trainer", name, tuple(_TRAINERS))
    return getattr(trl_agents, _TRAINERS[name])


def _code(options: TrainOptions) -> dict[str, Any]:
    """Import the trainer's arguments that are code, such as tools and reward functions."""
    keywords = options.environment_options or {}
    if keywords and not options.environment:
        raise ValueError("`environment_options` is set, but there is no `environment`.")
    if (options.trainer == "ricol" and not options.critic) or (options.trainer == "ppo" and options.critic):
        raise ValueError("`critic` is needed with `trainer: ricol`, and cannot be used with `trainer: ppo`.")
    try:
        keywords = json_object(keywords) if isinstance(keywords, str) else dict(keywords)
    except (argparse.ArgumentTypeError, TypeError, ValueError):
        raise ValueError("`environment_options` must hold names with their values.") from None
    files: dict = {}
    reward_models = [options.reward_model_name_or_path] if options.reward_model_name_or_path else []
    code: dict[str, Any] = {
        "environment_factory": options.environment and make_factory(options.environment, keywords, files),
        "tools": [import_object(str(name), files) for name in options.tools or ()],
        "reward_funcs": reward_models + [load_reward_func(str(name), files) for name in options.reward_funcs or ()],
    }
    code |= {name: import_object(getattr(options, name), files) for name in _CODE if getattr(options, name)}
    if isinstance(code.get("critic"), type):
        code["critic"] = code["critic"]()
    return code


def _tasks(options: TrainOptions, script: Any, mixture: Any, factory: Any, config: Any) -> tuple[Any, Any]:
    """Return the training and validation tasks. If the former are None, the trainer asks the environment for them."""
    from datasets import load_dataset
    from trl import get_dataset

    sources = {"tasks": options.tasks, "dataset_name": script.dataset_name, "datasets": mixture.datasets}
    named = [name for name, value in sources.items() if value]
    if len(named) > 1:
        raise ValueError(f"Both `{named[0]}` and `{named[1]}` name the tasks. Keep one of them.")
    splits = {}
    if mixture.datasets:
        splits = get_dataset(mixture)
    elif script.dataset_name and Path(script.dataset_name).is_file():
        raise ValueError(f"`dataset_name` is the file {script.dataset_name}. Name a file with `tasks`.")
    elif script.dataset_name:
        splits = load_dataset(script.dataset_name, name=script.dataset_config, streaming=script.dataset_streaming)

    def split(setting: str) -> Any:
        name = getattr(script, setting)
        if name not in splits:
            raise ValueError(f"`{setting}` is {name!r}, but the dataset's splits are: {', '.join(splits)}.")
        return splits[name]

    train_tasks = split("dataset_train_split") if splits else _read_tasks(options.tasks)
    if options.validation_tasks or config.eval_strategy == "no":
        return train_tasks, _read_tasks(options.validation_tasks)
    if splits:
        return train_tasks, split("dataset_test_split")
    if isinstance(factory, Suite):
        return train_tasks, factory.tasks("validation")
    raise ValueError("`eval_strategy` is set, so name a file of tasks as `validation_tasks`.")


def _read_tasks(path: str | None) -> Any:
    from datasets import Dataset

    from trl_agents.storage.sources import read_source

    if path is None:
        return None
    rows = read_source(path, are_tasks=True).rows
    names = dict.fromkeys(name for row in rows for name in row)
    return Dataset.from_dict({name: [row.get(name) for row in rows] for name in names}, on_mixed_types="use_json")

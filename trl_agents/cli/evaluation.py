"""`trl-agents eval` and `trl-agents compare`: a policy's results on a split, and two of those side by side."""

import argparse
import json
import re
from pathlib import Path
from typing import Any

from trl_agents._utils.hashing import checksum, concealed
from trl_agents._utils.references import import_object
from trl_agents.cli.environments import add_environment_arguments, load_factory, load_reward_func, load_tasks
from trl_agents.cli.logs import json_object
from trl_agents.envs.mix import suite_code
from trl_agents.envs.suite import suite_attribute
from trl_agents.policy.settings import ACTION_MODES, CUSTOM_PARTS, HISTORIES

_LIMITS = ("max_episode_steps", "history_length", "max_prompt_length", "max_completion_length")
_SETTINGS: tuple[str, ...] = (*_LIMITS, "eval_temperature", "action_mode", "chat_template_kwargs", "model_init_kwargs")
_SETTINGS += ("history", "top_p", "top_k", "stop_strings", "reasoning_markers")
_SETTINGS += ("answer_prefix", "end_of_turn", "template_date")
_HOW_IT_RUNS = ("batch_size", "environment_workers", "environment_timeout")
_OF_VLLM = ("use_vllm", "vllm_gpu_memory_utilization")
_OF_REWARDS = ("reward_funcs", "reward_weights", "success_reward", "reward_model_name_or_path")
_OF_ENDPOINTS = ("api_key_env", "max_concurrency", "request_options")


def add_command(commands: Any) -> None:
    parser = commands.add_parser("eval", help="play each task of a split once for each seed, and report success")
    add_environment_arguments(parser, split="test", more_help="; or none, for one reply to each prompt of --tasks")
    parser.add_argument("--tools", nargs="+", metavar="FILE.py:NAME", help="functions for the model to call")
    parser.add_argument("--eval_tasks", type=int, help="play only so many: those that a recipe's --eval_tasks takes")
    parser.add_argument(
        "--seeds", "--seed", type=int, nargs="+", help="default: the one that the model was trained with, or 42"
    )
    parser.add_argument("--output_dir", help="default: a folder under outputs/eval that the same command finds again")

    who = parser.add_argument_group("who plays")
    one = who.add_mutually_exclusive_group(required=True)
    one.add_argument("--model_name_or_path", help="a model, an adapter or a checkpoint; or its name at --base_url")
    one.add_argument("--policy", choices=("random", "expert"))
    who.add_argument("--prompting", default="default", choices=("default", "plain", "react", "reflexion"))
    who.add_argument("--attempts", type=int, help="most attempts at a task with reflexion (default: 3)")
    who.add_argument("--model_init_kwargs", type=json_object, metavar="JSON", help="for `from_pretrained`")
    who.add_argument("--use_vllm", action="store_const", const=True, help="have vLLM write a local model's replies")
    who.add_argument("--vllm_gpu_memory_utilization", type=float, help="its share of the GPU (default: 0.8)")
    who.add_argument("--base_url", help="of an OpenAI-compatible endpoint, such as http://localhost:8000/v1")
    who.add_argument("--api_key_env", help="the variable with the endpoint's key (default: OPENAI_API_KEY)")
    who.add_argument("--max_concurrency", type=int, help="most requests in flight on each rank (default: 16)")
    who.add_argument("--request_options", type=json_object, metavar="JSON", help="further fields of each request")

    rewards = parser.add_argument_group(
        "rewards", "Given a model's own functions, the others default to its saved ones."
    )
    rewards.add_argument(
        "--reward_funcs", nargs="*", metavar="FILE.py:NAME", help="name none to go by the environment"
    )
    rewards.add_argument("--reward_model_name_or_path", help="a reward model, which comes before the functions")
    rewards.add_argument("--reward_weights", type=float, nargs="+", help="one for each function")
    rewards.add_argument("--success_reward", type=float, help="the least return that counts as a success")

    settings = parser.add_argument_group("settings", "By default, those saved with the model, or else the paper's.")
    for name in _LIMITS:
        settings.add_argument(f"--{name}", type=int)
    settings.add_argument("--eval_temperature", type=float, help="0 is greedy")
    settings.add_argument("--action_mode", choices=ACTION_MODES)
    settings.add_argument("--history", choices=HISTORIES)
    settings.add_argument("--top_p", type=float, help="draw only from the likeliest tokens that make up this share")
    settings.add_argument("--top_k", type=int, help="draw only from so many of the likeliest")
    settings.add_argument("--stop_strings", nargs="+", metavar="TEXT")
    settings.add_argument("--reasoning_markers", nargs=2, metavar=("START", "END"))
    for name in ("answer_prefix", "end_of_turn", "template_date"):
        settings.add_argument(f"--{name}")
    settings.add_argument("--chat_template_kwargs", type=json_object, metavar="JSON")
    for name in CUSTOM_PARTS:
        settings.add_argument(f"--{name}", metavar="FILE.py:NAME")

    parser.add_argument("--batch_size", type=int, default=64, help="episodes side by side on a rank (default: 64)")
    parser.add_argument("--environment_workers", type=int, help="processes that step each rank's environments")
    parser.add_argument("--environment_timeout", type=float, help="most seconds for one reset or step")
    parser.set_defaults(run=run)

    parser = commands.add_parser("compare", help="compare two evaluations task by task")
    parser.add_argument("first", metavar="A", help="an evaluation's folder")
    parser.add_argument("second", metavar="B", help="another")
    parser.set_defaults(run=run_comparison)


def run(options: argparse.Namespace) -> None:
    from trl_agents._utils.ranks import rank_and_count
    from trl_agents.evaluation import evaluate
    from trl_agents.evaluation.tasks import take_tasks

    given = vars(options)
    policy = _policy(options)
    files: dict = {}
    if options.environment == "none" and not options.tasks:
        raise ValueError("Without an environment, name a file of prompts with `--tasks`.")
    factory = None if options.environment == "none" else load_factory(options, files)
    reward_funcs = options.reward_funcs and [load_reward_func(name, files) for name in options.reward_funcs]
    if options.reward_model_name_or_path:
        reward_funcs = [options.reward_model_name_or_path, *(reward_funcs or ())]
    tasks = take_tasks(load_tasks(factory, options), options.eval_tasks)
    evaluation = evaluate(
        policy,
        factory,
        tasks,
        options.output_dir or _default_folder(options),
        tools=[import_object(name, files) for name in options.tools or ()],
        reward_funcs=reward_funcs,
        reward_weights=options.reward_weights,
        success_reward=options.success_reward,
        labels=_labels(factory, options),
        **{name: given[name] for name in ("seeds", "prompting", "attempts", *_HOW_IT_RUNS, *_SETTINGS, *_OF_VLLM)},
        **{name: given[name] and import_object(given[name], files) for name in CUSTOM_PARTS},
    )
    if rank_and_count()[0] == 0:
        print(f"{evaluation}\nEach task's result and the episodes are in {evaluation.folder}.", flush=True)
        if evaluation.missing:
            raise SystemExit(1)


def run_comparison(options: argparse.Namespace) -> None:
    from trl_agents.evaluation import compare

    print(compare(options.first, options.second))


def _policy(options: argparse.Namespace) -> Any:
    from trl_agents.evaluation import Endpoint

    given = {name: value for name in _OF_ENDPOINTS if (value := getattr(options, name)) is not None}
    if options.base_url is None:
        if given:
            raise ValueError(f"`--{min(given)}` is for an endpoint, so it needs `--base_url`.")
        name = options.model_name_or_path
        return options.policy or (Path(name) if name in ("random", "expert") else name)
    if options.policy:
        raise ValueError("`--base_url` needs the model's name at the endpoint, as `--model_name_or_path`.")
    return Endpoint(options.model_name_or_path, options.base_url, **given)


def _labels(factory: Any, options: argparse.Namespace) -> dict[str, str]:
    """A built-in suite describes its own options. Those of any other factory may be secret."""
    split = options.split or (options.default_split if hasattr(factory, "tasks") and not options.tasks else None)
    labels = {"split": suite_attribute(factory, "split_names").get(split, split)}
    if suite_code(factory) is None:
        labels["options"] = concealed(" ".join(sorted(options.option)) or None)
        labels["data_dir"] = concealed(options.data_dir)
    return {name: value for name, value in labels.items() if value}


def _default_folder(options: argparse.Namespace) -> Path:
    incidental = (*_HOW_IT_RUNS, "max_concurrency", "api_key_env", "run", *_OF_VLLM[bool(options.use_vllm) :])
    given = {name: value for name, value in vars(options).items() if name not in incidental}
    # A folder keeps the name that it had before these flags existed.
    command = json.dumps(
        {name: value for name, value in given.items() if value is not None or name not in (*_OF_REWARDS, "tools")}
    )
    names = Path(options.environment).name, options.policy or Path(options.model_name_or_path).name
    return Path("outputs/eval", re.sub(r"[^\w.-]+", "-", "-".join([*names, checksum([command])[:6]])))

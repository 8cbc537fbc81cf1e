"""`trl-agents eval` evaluates a policy on a split, and `trl-agents compare` compares two evaluations."""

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
_RUNTIME_FLAGS = ("batch_size", "environment_workers", "environment_timeout")
_VLLM_FLAGS = ("use_vllm", "vllm_gpu_memory_utilization")
_REWARD_FLAGS = ("reward_funcs", "reward_weights", "success_reward", "reward_model_name_or_path")
_ENDPOINT_FLAGS = ("api_key_env", "max_concurrency", "request_options")
_AS_IN_CONFIGS = "as in the trainers' configs"


def add_command(commands: Any) -> None:
    parser = commands.add_parser("eval", help="play each task of a split once for each seed, and report success")
    add_environment_arguments(parser, split="test", more_help="; or none, for one reply to each prompt of --tasks")
    parser.add_argument("--tools", nargs="+", metavar="FILE.py:NAME", help="functions for the model to call")
    parser.add_argument("--eval_tasks", type=int, help="play only this many tasks, the same ones as a recipe does")
    parser.add_argument(
        "--seeds", "--seed", type=int, nargs="+", help="default: the one that the model was trained with, or 42"
    )
    parser.add_argument("--output_dir", help="default: a folder under outputs/eval, which the same command reuses")

    who = parser.add_argument_group("policy")
    one = who.add_mutually_exclusive_group(required=True)
    one.add_argument("--model_name_or_path", help="a model, an adapter or a checkpoint; or its name at --base_url")
    one.add_argument(
        "--policy",
        choices=("random", "expert"),
        help="play with random admissible actions or the environment's expert, and no model",
    )
    who.add_argument(
        "--prompting",
        default="default",
        choices=("default", "plain", "react", "reflexion"),
        help="default: the trainers' prompt; plain: an action without reasoning; react: the whole episode with "
        "earlier thoughts; reflexion: ReAct with up to --attempts tries and a note after each failure",
    )
    who.add_argument("--attempts", type=int, help="maximum attempts at a task with reflexion (default: 3)")
    who.add_argument("--model_init_kwargs", type=json_object, metavar="JSON", help="arguments of `from_pretrained`")
    who.add_argument("--use_vllm", action="store_const", const=True, help="generate a local model's replies with vLLM")
    who.add_argument("--vllm_gpu_memory_utilization", type=float, help="vLLM's share of GPU memory (default: 0.8)")
    who.add_argument("--base_url", help="the URL of an OpenAI-compatible endpoint, such as http://localhost:8000/v1")
    who.add_argument("--api_key_env", help="the variable with the endpoint's key (default: OPENAI_API_KEY)")
    who.add_argument("--max_concurrency", type=int, help="maximum concurrent requests per rank (default: 16)")
    who.add_argument("--request_options", type=json_object, metavar="JSON", help="further fields of each request")

    rewards = parser.add_argument_group(
        "rewards",
        "With the reward functions that the model was trained with, the other flags default to its saved settings.",
    )
    rewards.add_argument(
        "--reward_funcs",
        nargs="*",
        metavar="FILE.py:NAME",
        help="each as FILE.py:NAME or a name in trl.rewards; give the flag without names to use only the "
        "environment's reward",
    )
    rewards.add_argument("--reward_model_name_or_path", help="a reward model, which comes before the functions")
    rewards.add_argument("--reward_weights", type=float, nargs="+", help="one for each function")
    rewards.add_argument("--success_reward", type=float, help="the minimum return that counts as a success")

    settings = parser.add_argument_group("settings", "These default to the model's saved settings, or the paper's.")
    for name in _LIMITS:
        settings.add_argument(f"--{name}", type=int, help=_AS_IN_CONFIGS)
    settings.add_argument("--eval_temperature", type=float, help="the sampling temperature; 0 is greedy")
    settings.add_argument("--action_mode", choices=ACTION_MODES, help=_AS_IN_CONFIGS)
    settings.add_argument("--history", choices=HISTORIES, help=_AS_IN_CONFIGS)
    settings.add_argument("--top_p", type=float, help="the threshold of nucleus sampling")
    settings.add_argument("--top_k", type=int, help="sample only from this many of the likeliest tokens")
    settings.add_argument("--stop_strings", nargs="+", metavar="TEXT", help=_AS_IN_CONFIGS)
    settings.add_argument("--reasoning_markers", nargs=2, metavar=("START", "END"), help=_AS_IN_CONFIGS)
    for name in ("answer_prefix", "end_of_turn", "template_date"):
        settings.add_argument(f"--{name}", help=_AS_IN_CONFIGS)
    settings.add_argument("--chat_template_kwargs", type=json_object, metavar="JSON", help=_AS_IN_CONFIGS)
    for name in CUSTOM_PARTS:
        settings.add_argument(f"--{name}", metavar="FILE.py:NAME", help="as FILE.py:NAME or MODULE:NAME")

    parser.add_argument("--batch_size", type=int, default=64, help="concurrent episodes per rank (default: 64)")
    parser.add_argument("--environment_workers", type=int, help="environment worker processes per rank")
    parser.add_argument("--environment_timeout", type=float, help="the timeout of one reset or step, in seconds")
    parser.set_defaults(run=run)

    parser = commands.add_parser("compare", help="compare two evaluations task by task")
    parser.add_argument("first", metavar="A", help="an evaluation's folder")
    parser.add_argument("second", metavar="B", help="another evaluation's folder")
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
    reward_funcs = None
    if options.reward_funcs is not None:
        reward_funcs = [load_reward_func(name, files) for name in options.reward_funcs]
    if options.reward_model_name_or_path:
        reward_funcs = [options.reward_model_name_or_path, *(reward_funcs or ())]
    tasks = take_tasks(load_tasks(factory, options), options.eval_tasks)
    forwarded = ("seeds", "prompting", "attempts", *_RUNTIME_FLAGS, *_SETTINGS, *_VLLM_FLAGS)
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
        **{name: given[name] for name in forwarded},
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

    given = {name: getattr(options, name) for name in _ENDPOINT_FLAGS if getattr(options, name) is not None}
    if options.base_url is None:
        if given:
            raise ValueError(f"`--{min(given)}` is for an endpoint, so it needs `--base_url`.")
        name = options.model_name_or_path
        return options.policy or (Path(name) if name in ("random", "expert") else name)
    if options.policy:
        raise ValueError("`--base_url` needs the model's name at the endpoint, as `--model_name_or_path`.")
    return Endpoint(options.model_name_or_path, options.base_url, **given)


def _labels(factory: Any, options: argparse.Namespace) -> dict[str, str]:
    """Return the labels to store with the results.

    A built-in suite describes its own options. Any other factory's options may be secret, so they are hashed.
    """
    split = options.split or (options.default_split if hasattr(factory, "tasks") and not options.tasks else None)
    labels = {"split": suite_attribute(factory, "split_names").get(split, split)}
    if suite_code(factory) is None:
        labels["options"] = concealed(" ".join(sorted(options.option)) or None)
        labels["data_dir"] = concealed(options.data_dir)
    return {name: value for name, value in labels.items() if value}


def _default_folder(options: argparse.Namespace) -> Path:
    incidental = [*_RUNTIME_FLAGS, "max_concurrency", "api_key_env", "run", "vllm_gpu_memory_utilization"]
    if not options.use_vllm:
        incidental.append("use_vllm")
    given = {name: value for name, value in vars(options).items() if name not in incidental}
    # Unset reward and tool flags are left out of the hash, so that folders written without those flags are found.
    command = json.dumps(
        {name: value for name, value in given.items() if value is not None or name not in (*_REWARD_FLAGS, "tools")}
    )
    names = Path(options.environment).name, options.policy or Path(options.model_name_or_path).name
    return Path("outputs/eval", re.sub(r"[^\w.-]+", "-", "-".join([*names, checksum([command])[:6]])))

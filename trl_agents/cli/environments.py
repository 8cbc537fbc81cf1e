"""Command-line flags that select an environment and its tasks."""

import argparse
import functools
import inspect
from collections.abc import Sequence
from typing import Any

import yaml

import trl_agents.envs as envs
from trl_agents._utils.references import import_object

_SUITES = {"alfworld": "ALFWorld", "babyai": "BabyAI", "textworld": "TextWorld", "webshop": "WebShop"}
_NAMES = (*_SUITES, "alfworld-demo", "webshop-demo")
ENVIRONMENT_HELP = f"{', '.join(_NAMES)}, or your own factory as FILE.py:NAME or MODULE:NAME"


def add_environment_arguments(parser: argparse.ArgumentParser, split: str, more_help: str = "") -> None:
    parser.add_argument("environment", help=ENVIRONMENT_HELP + more_help)
    parser.add_argument("--data_dir", help="the folder with the suite's files")
    parser.add_argument(
        "--option",
        action="append",
        default=[],
        metavar="NAME=VALUE",
        help="an argument of the suite or the factory, such as level=GoToObj; can be repeated",
    )
    parser.add_argument("--split", help=f"the split of the tasks (default: {split})")
    parser.add_argument("--tasks", metavar="FILE", help="your own task rows, as Parquet, JSON Lines, JSON or CSV")
    parser.set_defaults(default_split=split)


def load_tasks(factory: Any, options: argparse.Namespace) -> Sequence[Any]:
    """Return the tasks that the flags select. A factory without tasks of its own gets one empty task."""
    if options.tasks:
        from trl_agents.storage.sources import read_source

        return read_source(options.tasks, options.split, are_tasks=True).rows
    if not hasattr(factory, "tasks"):
        if options.split:
            raise ValueError(f"{options.environment} has no `tasks(split)`. Name a file of tasks with `--tasks`.")
        return [{}]
    split = options.split or options.default_split
    tasks = factory.tasks(split)
    if not len(tasks):
        raise ValueError(f"The split {split!r} has no tasks.")
    return tasks


def load_factory(options: argparse.Namespace, files: dict | None = None) -> Any:
    keywords = {} if options.data_dir is None else {"data_dir": options.data_dir}
    for number, option in enumerate(options.option, 1):
        name, equals, value = option.partition("=")
        if not equals:
            # The value is left out of the message, since it may be an API key.
            raise ValueError(f"`--option` number {number} has no `=`. Write it as NAME=VALUE.")
        keywords[name] = _typed(value)
    return make_factory(options.environment, keywords, files)


def make_factory(environment: str, keywords: dict[str, Any], files: dict | None = None) -> Any:
    """Return the named built-in suite or the user's own factory, with `keywords` as its arguments."""
    if environment in _NAMES:
        name, _, demo = environment.partition("-")
        suite = getattr(envs, _SUITES[name])
        make = suite.demo if demo else suite
        _check_keywords(environment, make, keywords)
        return make(**keywords)

    if ":" not in environment:
        raise ValueError(
            f"There is no environment {environment!r}. Use {', '.join(_NAMES)}, FILE.py:NAME or MODULE:NAME."
        )
    own = import_object(environment, files)
    if isinstance(own, type) and hasattr(own, "tasks") and not hasattr(own, "reset"):
        _check_keywords(environment, own, keywords)
        return own(**keywords)
    if not keywords:
        return own
    _check_keywords(environment, own, keywords)
    return functools.partial(own, **keywords)


def load_reward_func(name: str, files: dict) -> Any:
    """Load a reward function by FILE.py:NAME, MODULE:NAME or, as in `trl grpo`, a dotted path or its TRL name."""
    if ":" in name or "." in name:
        return import_object(name if ":" in name else ":".join(name.rsplit(".", 1)), files)
    import trl.rewards

    if name == "get_soft_overlong_punishment":
        return trl.rewards.get_soft_overlong_punishment(max_completion_len=1280, soft_punish_cache=256)
    known = [one for one in dir(trl.rewards) if one.endswith("_reward") and not one.startswith("get_")]
    if name not in known:
        raise ValueError(f"There is no reward function {name!r}. Use {', '.join(known)}, FILE.py:NAME or MODULE:NAME.")
    return getattr(trl.rewards, name)


def _typed(text: str) -> Any:
    """Parse a number, a boolean or a list. Any other text is returned unchanged."""
    try:
        value = yaml.safe_load(text)
    except yaml.YAMLError:
        return text
    return value if isinstance(value, int | float | list) else text


def _check_keywords(name: str, function: Any, keywords: dict[str, Any]) -> None:
    signature = inspect.signature(function)
    try:
        signature.bind(**keywords)
    except TypeError as error:
        raise ValueError(f"{name} {error}. Its options are: {', '.join(signature.parameters) or 'none'}.") from None

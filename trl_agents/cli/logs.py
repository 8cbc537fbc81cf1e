"""Command-line flags that select logged episodes and the credit settings."""

import argparse
import json
from typing import Any

_NUMBERS = {
    "gamma": "the discount (0.95)",
    "gae_lambda": "lambda of GAE (0.5)",
    "dca_weight": "K, the extra weight of states with the same history (6)",
    "step_advantage_weight": "the weight of the step term (1)",
    "format_penalty": "subtracted from a step whose `well_formed` is false (0.1)",
}


def json_object(text: str) -> dict[str, Any]:
    value = json.loads(text)
    if not isinstance(value, dict):
        raise ValueError
    return value


def add_source_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "path",
        help="a run's folder; a file or folder of Parquet, JSON Lines, JSON or CSV; or a Dataset, saved or on the Hub",
    )
    parser.add_argument(
        "--column",
        action="append",
        default=[],
        metavar="OURS=YOURS",
        help="your name for a column, such as observation=obs or terminated=info.done; can be repeated",
    )
    parser.add_argument("--split", help="the split to read, if a Dataset has several")


def add_log_arguments(parser: argparse.ArgumentParser) -> None:
    add_source_arguments(parser)
    credit = parser.add_argument_group(
        "credit", "These default to the settings stored with a run's rollouts, or else to the values in brackets."
    )
    credit.add_argument(
        "--method",
        "--credit_method",
        help="shadow (the default), shadow_plus, gigpo, grpo, rloo, hgpo, graphgpo, crbc, or your own as MODULE:NAME "
        "or FILE.py:NAME",
    )
    credit.add_argument("--credit_options", type=json_object, metavar="JSON", help="the method's own settings")
    for name, text in _NUMBERS.items():
        credit.add_argument(f"--{name}", type=float, help=text)
    credit.add_argument("--separate_states", type=str.lower, choices=("true", "false"), help="DIS (true)")
    credit.add_argument(
        "--state_matching", choices=("exact", "learned"), help="'learned' leaves noise out of observations (exact)"
    )
    credit.add_argument("--scale_rewards", choices=("none", "group"), help="divide by the standard deviation (none)")


def log_options(options: argparse.Namespace) -> dict[str, Any]:
    """Return the keyword arguments for `load_rollouts`."""
    columns = {}
    for pair in options.column:
        ours, _, theirs = pair.partition("=")
        if not theirs:
            raise ValueError(f"`--column` is {pair!r}. Write it as OURS=YOURS, such as observation=obs.")
        columns[ours] = theirs
    return {"columns": columns, "split": options.split}


def credit_options(options: argparse.Namespace) -> dict[str, Any]:
    """Return the credit settings that were given on the command line."""
    settings = {name: getattr(options, name) for name in (*_NUMBERS, "method", "scale_rewards", "state_matching")}
    if options.separate_states is not None:
        settings["separate_states"] = options.separate_states == "true"
    return (options.credit_options or {}) | {name: value for name, value in settings.items() if value is not None}

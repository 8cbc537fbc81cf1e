"""The `trl-agents` command."""

import argparse
from collections.abc import Sequence
from functools import partial
from typing import Any

from trl_agents._utils.exits import short_errors
from trl_agents._utils.version import __version__
from trl_agents.cli import credit, data, demo, evaluation, export, play, report, train, view


def make_parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(prog="trl-agents", description="Train LLM agents on long, sparse-reward tasks.")
    parser.add_argument("--version", action="version", version=__version__)
    # An abbreviated flag would break once another flag with the same prefix is added.
    exact: Any = partial(argparse.ArgumentParser, allow_abbrev=False)
    commands = parser.add_subparsers(required=True, metavar="COMMAND", parser_class=exact)
    for command in (demo, train, evaluation, report, view, credit, export, play, data):
        command.add_command(commands)
    return parser


def main(argv: Sequence[str] | None = None) -> None:
    options = make_parser().parse_args(argv)
    with short_errors():
        options.run(options)

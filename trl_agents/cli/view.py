"""`trl-agents view`: a page that shows why each action got its credit."""

import argparse
from pathlib import Path
from typing import Any

from trl_agents.cli.logs import add_log_arguments, credit_options, log_options


def add_command(commands: Any) -> None:
    parser = commands.add_parser("view", help="write one HTML page with learning curves and each action's credit")
    add_log_arguments(parser)
    parser.add_argument("--output", type=Path, default=Path("view.html"), help="default: %(default)s")
    parser.add_argument("--rollouts", type=int, nargs="+", help="take the groups from these rollouts only")
    parser.add_argument("--groups", nargs="+", help="show these groups, by their `group` or their `task_id`")
    parser.add_argument("--max_megabytes", type=float, default=16, help="the page's size limit (default: %(default)s)")
    parser.set_defaults(run=run)


def run(options: argparse.Namespace) -> None:
    from trl_agents.report import view

    if options.output.suffix.lower() not in (".html", ".htm"):
        raise ValueError(f"`--output` is {options.output}. Name a file that ends in .html.")
    page = view(
        options.path,
        rollouts=options.rollouts,
        groups=options.groups,
        max_megabytes=options.max_megabytes,
        **log_options(options),
        **credit_options(options),
    )
    page.save(options.output)
    print("\n".join([f"Wrote {options.output}.", *page.notes]))

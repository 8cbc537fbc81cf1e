"""`trl-agents report`: a table and learning curves of several runs."""

import argparse
from pathlib import Path
from typing import Any


def add_command(commands: Any) -> None:
    parser = commands.add_parser("report", help="compare runs: a table and learning curves, with intervals over seeds")
    parser.add_argument("runs", nargs="+", metavar="RUN", help="a run's output folder, or a folder with runs below it")
    parser.add_argument(
        "--output",
        type=Path,
        default=Path("report.png"),
        help="the curves, as .png, .svg or .pdf (default: %(default)s)",
    )
    parser.set_defaults(run=run)


def run(options: argparse.Namespace) -> None:
    from trl_agents.report import report

    result = report(options.runs)
    result.plot(options.output)
    print(f"{result}\n\nThe curves are in {options.output}.")

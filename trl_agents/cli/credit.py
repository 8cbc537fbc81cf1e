"""`trl-agents credit`: credit for episodes that any framework has logged."""

import argparse
from pathlib import Path
from typing import Any

from trl_agents.cli.logs import add_log_arguments, credit_options, log_options


def add_command(commands: Any) -> None:
    parser = commands.add_parser("credit", help="compute each step's credit for logged episodes")
    add_log_arguments(parser)
    parser.add_argument("--output", type=Path, required=True, help="a .parquet, .jsonl or .json file")
    parser.set_defaults(run=run)


def run(options: argparse.Namespace) -> None:
    from trl_agents.credit.assign import settings_to_recompute, with_credit
    from trl_agents.storage.format import metadata_of
    from trl_agents.storage.sources import stored_credit_settings
    from trl_agents.storage.tables import check_output, load_rollouts, save_table

    output = options.output.expanduser()
    check_output(output, options.path)
    settings = settings_to_recompute(stored_credit_settings(options.path), credit_options(options))
    table = with_credit(load_rollouts(options.path, **log_options(options)), settings).data.table
    save_table(table, output, metadata_of(settings.to_dict()))

    sizes = table.group_by("group").aggregate([("episode", "count_distinct")])["episode_count_distinct"].to_pylist()
    print(f"Wrote {output}: {len(table)} steps of {sum(sizes)} episodes in {len(sizes)} groups.")
    print(", ".join(f"{name}={value}" for name, value in settings.to_dict().items()))
    singletons = sizes.count(1)
    if singletons:
        print(
            f"{singletons} groups have one episode, and so no other to compare it with. A group is the episodes of a "
            "task."
        )

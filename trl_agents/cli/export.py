"""`trl-agents export`: episodes as conversations, for TRL's `SFTTrainer`."""

import argparse
from pathlib import Path
from typing import Any

from trl_agents.cli.logs import add_source_arguments, log_options


def add_command(commands: Any) -> None:
    parser = commands.add_parser("export", help="write episodes as conversations, for TRL's SFTTrainer")
    add_source_arguments(parser)
    parser.add_argument("--output", type=Path, required=True, help="a .parquet, .jsonl or .json file")
    parser.add_argument("--successful", action="store_true", help="only the episodes that succeeded")
    parser.set_defaults(run=run)


def run(options: argparse.Namespace) -> None:
    from trl_agents._utils.messages import is_masked
    from trl_agents.policy.exporting import conversations_of
    from trl_agents.storage.tables import (
        check_output,
        episodes_from_rollouts,
        load_rollouts,
        save_as_json,
        save_chats_as_parquet,
    )

    output = options.output.expanduser()
    check_output(output, options.path)
    rollouts = load_rollouts(options.path, **log_options(options))
    episodes = episodes_from_rollouts(rollouts)
    kept = episodes
    if options.successful and any(episode.success is not None for episode in episodes):
        kept = [episode for episode in episodes if episode.success]
    elif options.successful:
        print(
            "Success is unknown, so a return above 0 counts as one. A log's column is named by --column success=NAME."
        )
        kept = [episode for episode in episodes if episode.reward_known and episode.total_reward > 0]
    if not kept:
        raise ValueError(f"None of the {len(episodes)} episodes succeeded, so there is nothing to write.")
    is_foreign = "format_version" not in rollouts.column_names
    rows = [row for episode in kept for row in conversations_of(episode, is_foreign)]
    if output.suffix.lower() == ".parquet":
        save_chats_as_parquet(rows, output)
    else:
        save_as_json(rows, output)
    split = f", as {len(rows)} conversations" if len(rows) != len(kept) else ""
    print(f"Wrote {output}: {len(kept)} of {len(episodes)} episodes{split}.")
    masked = sum(one["role"] == "assistant" and is_masked(one) for row in rows for one in row["messages"])
    if masked:
        print(
            f"{masked:,} replies are masked, as by `weight: 0`. ImitationTrainer skips those, and SFTTrainer does not."
        )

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
    from datasets import Dataset

    from trl_agents._utils.files import replacing
    from trl_agents.policy.exporting import conversation_of
    from trl_agents.storage.tables import check_output, episodes_from_rollouts, load_rollouts, save_as_json

    output = options.output.expanduser()
    check_output(output, options.path)
    rollouts = load_rollouts(options.path, **log_options(options))
    episodes = kept = episodes_from_rollouts(rollouts)
    if options.successful and any(episode.success is not None for episode in episodes):
        kept = [episode for episode in episodes if episode.success]
    elif options.successful:
        print(
            "Success is unknown, so a return above 0 counts as one. A log's column is named by --column success=NAME."
        )
        kept = [episode for episode in episodes if episode.reward_known and episode.total_reward > 0]
    if not kept:
        raise ValueError(f"None of the {len(episodes)} episodes succeeded, so there is nothing to write.")
    rows = [conversation_of(episode, is_logged_chat="format_version" not in rollouts.column_names) for episode in kept]
    if output.suffix.lower() == ".parquet":
        with replacing(output) as partial:
            # Otherwise each call would get all other calls' arguments, as nulls.
            Dataset.from_list(rows, on_mixed_types="use_json").to_parquet(partial)
    else:
        save_as_json(rows, output)
    print(f"Wrote {output}: {len(kept)} of {len(episodes)} episodes.")

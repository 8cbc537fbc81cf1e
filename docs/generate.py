"""Writes the manual's reference pages from the docstrings, the config fields and the commands' flags.

make reference
"""

import argparse
import dataclasses
import importlib
import inspect
import re
import textwrap
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from trl import GRPOConfig

import trl_agents
from trl_agents.cli import make_parser
from trl_agents.cli.train import TrainOptions
from trl_agents.trainers import inherited_options

NOTICE = "<!-- `make reference` writes this page. Edit the source, and not this file. -->"
PACKAGES = ("", ".envs", ".credit", ".objectives", ".reflection", ".evaluation", ".report", ".pocket", ".recipes")
CONFIGS = ("AgentConfig", "ShadowConfig", "RICOLConfig", "PPOConfig", "ImitationConfig")
# The methods and properties that are public. Listing one here promises that later releases keep it.
MEMBERS = {
    "Agent": ["from_pretrained", "play", "reset", "act"],
    "AgentTrainer": ["train", "evaluate", "save_model", "push_to_hub", "push_rollouts_to_hub"],
    "ALFWorld": ["demo", "tasks"],
    "BabyAI": ["tasks"],
    "CriticRequest": ["privileged"],
    "Environment": ["reset", "step"],
    "Episode": ["total_reward", "final_answer"],
    "Evaluation": ["load", "success", "success_by_type", "reward", "score", "missing"],
    "Objective": ["name", "prepare", "loss", "start", "after_update", "save"],
    "Rollout": ["sample"],
    "ScoredBatch": ["logps", "old_logps", "entropies", "weights", "per_unit", "kl"],
    "Step": ["action"],
    "Suite": ["tasks", "with_expert", "data_version"],
    "TextWorld": ["tasks"],
    "WebShop": ["demo", "tasks", "noun_source"],
}
_SECTION = re.compile(r"(?m)^(Args|Attributes|Returns|Yields|Raises):\n((?: {4}.*\n?)+)")
_LINE_WIDTH = 100


def pages() -> dict[str, str]:
    """Return the text of each generated page, by its file name."""
    blocks = {"reference.md": reference_page(), "settings.md": settings_page(), "commands.md": commands_page()}
    return {name: "\n\n".join(filter(None, [NOTICE, *page])) + "\n" for name, page in blocks.items()}


def reference_page() -> list[str]:
    blocks = ["# API reference", "These are all the [public](architecture.md#what-is-public) names."]
    for package in PACKAGES:
        module = importlib.import_module(f"trl_agents{package}")
        blocks.append(f"## {module.__name__}")
        for name in module.__all__:
            blocks += describe_object(name, getattr(module, name))
    return blocks


def describe_object(name: str, value: Any) -> list[str]:
    heading = f"### {name}"
    if name in CONFIGS:
        return [heading, docstring(value), f"[Settings](settings.md#{name.lower()}) lists its fields."]
    if inspect.isfunction(value):
        return [heading, signature(name, value), docstring(value)]
    if type(value).__module__ in ("typing", "collections.abc") and not inspect.isclass(value):
        alias = re.sub(r"\b(?:\w+\.)+", "", str(value))
        return [heading, f"The type `{alias}`."]
    blocks = [heading]
    is_protocol = getattr(value, "_is_protocol", False)
    if inspect.isclass(value) and inspect.isfunction(value.__init__) and not is_protocol:
        blocks.append(signature(name, value.__init__))
    blocks.append(docstring(value))
    for member_name in MEMBERS.get(name, []):
        member = getattr(value, member_name)
        blocks.append(f"#### {name}.{member_name}")
        if callable(member):
            blocks.append(signature(member_name, member))
        blocks.append(docstring(member))
    return blocks


def signature(name: str, function: Any) -> str:
    """Return a code block with the parameters and their defaults.

    Annotations are left out, since their text depends on the versions of Python and of other libraries.
    """
    parameters = []
    for parameter in inspect.signature(function).parameters.values():
        if parameter.name == "self" or parameter.name.startswith("_"):
            continue
        is_literal = isinstance(parameter.default, str | int | float | tuple | None)
        default = parameter.default if is_literal or parameter.default is parameter.empty else ...
        parameters.append(parameter.replace(annotation=parameter.empty, default=default))
    text = name + str(inspect.Signature(parameters)).replace("=Ellipsis", "=...")
    lines = textwrap.fill(text, _LINE_WIDTH, subsequent_indent="    ", break_on_hyphens=False)
    return f"```text\n{lines}\n```"


def docstring(value: Any) -> str:
    """Return a Google-style docstring as Markdown."""
    return _SECTION.sub(_section, escape(inspect.getdoc(value) or "")).strip()


def _section(match: re.Match) -> str:
    title = match[1]
    body = textwrap.dedent(match[2])
    if title in ("Returns", "Yields"):
        return f"**{title}:** {' '.join(body.split())}\n"
    items = []
    for entry in re.split(r"\n(?=\S)", body.strip()):
        names, _, meaning = " ".join(entry.split()).partition(": ")
        items.append(f"- {code_list(names.split(', '))}: {meaning}\n")
    return f"**{title}:**\n\n{''.join(items)}"


def settings_page() -> list[str]:
    blocks = [
        "# Settings",
        "Each setting is a field of a config, and a flag of the recipes and of `trl-agents train`. All trainers have "
        "the settings of `AgentConfig`, and each trainer's config adds or redefines some. A default of `None` means "
        "unset: the trainer [gives it a value](training.md#defaults) in `trainer.args`.",
    ]
    for name in CONFIGS:
        base = GRPOConfig if name == "AgentConfig" else trl_agents.AgentConfig
        inherited = dataclasses.fields(base)
        own = [field for field in dataclasses.fields(getattr(trl_agents, name)) if field not in inherited]
        blocks += [f"## {name}", fields_table(own)]
    vllm = inherited_options._WITH_VLLM
    return [
        *blocks,
        "## Inherited options",
        "The options of transformers' `TrainingArguments` work as usual, unless they are listed below.",
        f"These options of `GRPOConfig` work: {code_list(sorted(inherited_options._HONOURED))}.",
        *(f'These work with `vllm_mode="{mode}"`: {code_list(sorted(names))}.' for mode, names in vllm.items()),
        f"These are ignored, with a notice: {code_list(sorted(inherited_options._HARMLESS))}.",
        "All other options of `GRPOConfig` raise an error, including these:",
        table(
            ["Options", "Reason"],
            [[code_list(names.split()), reason] for reason, names in inherited_options._REFUSED.items()],
        ),
    ]


def fields_table(fields: Iterable[dataclasses.Field]) -> str:
    rows = [[f"`{field.name}`", f"`{field.default!r}`", field.metadata["help"]] for field in fields]
    return table(["Setting", "Default", "Meaning"], rows)


def commands_page() -> list[str]:
    blocks = ["# Commands", "`python -m trl_agents` is the same as `trl-agents`, for use with `accelerate launch -m`."]
    # argparse has no public way to list a parser's arguments.
    (commands,) = (action for action in make_parser()._actions if isinstance(action, argparse._SubParsersAction))
    for command in commands._choices_actions:
        blocks += [f"## trl-agents {command.dest}", escape(f"{command.help[0].upper()}{command.help[1:]}.")]
        if command.dest == "train":
            blocks.append("It takes `--config FILE.yaml`, the [settings](settings.md), TRL's options, and these:")
            blocks.append(fields_table(dataclasses.fields(TrainOptions)))
        else:
            blocks.append(flags_table(commands.choices[command.dest]))
    return blocks


def flags_table(parser: argparse.ArgumentParser) -> str:
    rows = []
    for action in parser._actions:
        if action.dest == "help" or action.help == argparse.SUPPRESS:
            continue
        name = code_list(action.option_strings or [action.dest.upper()])
        if action.choices:
            name += f" ({', '.join(map(str, action.choices))})"
        has_default = action.default not in (None, [], argparse.SUPPRESS) and action.nargs != 0
        rows.append([name, f"`{action.default}`" if has_default else "", (action.help or "") % vars(action)])
    return table(["Argument", "Default", "Meaning"], rows)


def table(header: list[str], rows: list[list[str]]) -> str:
    lines = [header, ["---"] * len(header), *rows]
    return "\n".join(f"| {' | '.join(escape(cell).replace('|', '&#124;') for cell in line)} |" for line in lines)


def code_list(names: Iterable[str]) -> str:
    return ", ".join(f"`{name}`" for name in names)


def escape(text: str) -> str:
    """Keep `<` from being read as HTML, except in code spans and indented code, where it is safe."""
    return re.sub(r"(?m)(`+[^`]*`+|(?<=\n\n)(?: {4}.*\n?)+)|<", lambda match: match[1] or "&lt;", text)


if __name__ == "__main__":
    for file_name, page in pages().items():
        Path(__file__).with_name(file_name).write_text(page, encoding="utf-8")

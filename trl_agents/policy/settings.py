"""The settings under which a model acts. They are saved beside its weights."""

import json
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, fields, replace
from datetime import date
from pathlib import Path
from typing import Any, Self

from trl_agents._utils.checks import check_choice, check_count, check_range, check_version
from trl_agents._utils.files import check_not_truncated, hub_options, write_json

AGENT_FILE = "agent_config.json"
# A file that is in a checkpoint for as long as it is being written.
INCOMPLETE = "INCOMPLETE"
FORMAT_VERSION = 1
# Arguments of the trainers that are code. Only their names are saved.
CUSTOM_PARTS = ("prompt_builder", "action_parser")
# The default seed of transformers.
DEFAULT_SEED = 42
ACTION_MODES = ("generate", "choose", "tool")
HISTORIES = ("window", "transcript")
# The trainers' configs use other names for these settings, since there they apply only to evaluation.
CONFIG_NAMES = {"top_p": "eval_top_p", "top_k": "eval_top_k"}


@dataclass(frozen=True)
class ActingSettings:
    """The settings for acting. Names and defaults match the trainers' configs, except for `CONFIG_NAMES`."""

    action_mode: str = "generate"
    history_length: int = 2
    max_episode_steps: int = 50
    max_prompt_length: int = 2048
    max_completion_length: int = 512
    eval_temperature: float = 0.4
    chat_template_kwargs: Mapping[str, Any] | None = None
    prompt_style: str = "full"
    history: str = "window"
    stop_strings: Sequence[str] | None = None
    top_p: float = 1.0
    top_k: int = 0
    reasoning_markers: Sequence[str] | None = None
    answer_prefix: str | None = None
    end_of_turn: str | None = None
    template_date: str = "2025-01-01"
    retry_malformed: bool = True

    def __post_init__(self) -> None:
        check_choice("action_mode", self.action_mode, ACTION_MODES)
        check_choice("history", self.history, HISTORIES)
        check_choice("prompt_style", self.prompt_style, ("full", "brief", "raw"))
        check_count("history_length", self.history_length, least=0)
        for name in ("max_episode_steps", "max_prompt_length", "max_completion_length"):
            check_count(name, getattr(self, name))
        check_range("eval_temperature", self.eval_temperature)
        check_range("top_p", self.top_p, low=1e-6, high=1)
        check_count("top_k", self.top_k, least=0)
        if self.stop_strings is not None and not _are_texts(self.stop_strings):
            raise ValueError(f'`stop_strings` is {self.stop_strings!r}. Use a list of texts, such as ["</answer>"].')
        if self.stop_strings and self.action_mode == "choose":
            raise ValueError('`stop_strings` is set, but `action_mode="choose"` samples no text. Unset it.')
        if self.end_of_turn == "" and self.action_mode != "choose":
            raise ValueError('`end_of_turn` is empty, but a written reply has to end. That needs "choose".')
        markers = self.reasoning_markers
        if markers is not None and not (_are_texts(markers) and len(markers) == 2):
            raise ValueError(f'`reasoning_markers` is {markers!r}. Use two texts, such as ["<think>", "</think>"].')
        try:
            if self.template_date != "today":
                date.fromisoformat(self.template_date)
        except (TypeError, ValueError):
            raise ValueError(f'`template_date` is {self.template_date!r}. Use "YYYY-MM-DD" or "today".') from None

    def updated(self, values: Mapping[str, Any]) -> Self:
        """Return a copy with the given values. Unknown names and None values are ignored."""
        changes = {f.name: values[f.name] for f in fields(self) if values.get(f.name) is not None}
        switches_to_tool = changes.get("action_mode") == "tool" and self.action_mode != "tool"
        if switches_to_tool and "history_length" not in changes:
            changes.setdefault("history", "transcript")
        return replace(self, **changes)


def _are_texts(value: object) -> bool:
    return isinstance(value, list | tuple) and all(isinstance(text, str) and text for text in value)


def check_vllm_mode(action_mode: str) -> None:
    if action_mode == "choose":
        raise ValueError(
            '`use_vllm` is set, but `action_mode="choose"` scores the actions and samples no text. Unset it.'
        )


def find_agent_file(model: str | Path, model_init_kwargs: Mapping[str, Any] | None = None) -> dict[str, Any]:
    """Return the agent config saved with a model, in a folder or on the Hub, or {} if there is none.

    This is the first access to any model, so it also reports a wrong model name.
    """
    from transformers.utils import cached_file

    def find(name: str, **options: bool) -> str | None:
        where = hub_options(model_init_kwargs or {})
        return cached_file(str(model), name, _raise_exceptions_for_missing_entries=False, **where, **options)

    if Path(model, INCOMPLETE).exists():
        raise ValueError(f"{model} was not written to its end. Use an earlier checkpoint.")
    check_not_truncated(Path(model).glob("*.safetensors"))
    unknown = (
        f"The model {str(model)!r} is no folder with a model, and could not be had from the Hub. Check its spelling "
        "and your connection. For a private or gated one, run `hf auth login`."
    )
    try:
        found = find("config.json") or find("adapter_config.json")
    except (OSError, ValueError) as error:
        raise FileNotFoundError(f"{unknown} ({str(error).strip().splitlines()[0]})") from error
    if not found:
        raise FileNotFoundError(unknown)
    # Without a connection, the cache may not know that a model has no such file.
    path = find(AGENT_FILE, _raise_exceptions_for_connection_errors=False)
    return {} if path is None else read_agent_file(Path(path))


def write_agent_file(folder: Path, content: Mapping[str, Any]) -> None:
    write_json(folder / AGENT_FILE, {"format_version": FORMAT_VERSION, **content})


def read_agent_file(path: Path) -> dict[str, Any]:
    try:
        content = json.loads(path.read_bytes())
        version = int(content["format_version"])
    except (OSError, ValueError, KeyError, TypeError) as error:
        raise ValueError(f"{path} is missing or damaged.") from error
    check_version(path, version, FORMAT_VERSION)
    try:
        ActingSettings().updated(content)
    except ValueError as error:
        raise ValueError(f"{path}: {error}") from None
    return content

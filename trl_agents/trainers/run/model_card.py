"""The model card: what was trained, on what, how well it did, and how to run it."""

import re
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from importlib.metadata import version
from pathlib import Path
from typing import Any

from huggingface_hub import ModelCardData

from trl_agents._utils.cards import plain, table
from trl_agents._utils.files import write_text
from trl_agents._utils.hashing import checksum
from trl_agents._utils.references import name_of, unwrapped
from trl_agents._utils.version import __version__
from trl_agents.envs.mix import Functions, Mix, Source, suite_code

# The last line of a card holds a checksum, which shows that we wrote the text above it and that it is unedited.
_SEAL = "<!-- trl-agents {} -->\n"
# Cards from release 0.1.0 have no checksum.
_UNSEALED_CARD = re.compile(
    r"---\n.*\nTrained with trl_agents 0\.1\.0, [^\n]*\n\s*(## Citation\n\n```.*```\n)?", re.DOTALL
)


@dataclass(frozen=True)
class ModelCard:
    """The content of a model card. `str(card)` renders it as Markdown.

    Attributes:
        base_model: The base model's name on the Hub, or None if it came from a local folder, whose path is private.
        custom_parts: The trainer's arguments that a user of the agent must pass again.
    """

    name: str
    repository: str
    method: str
    paper: Mapping[str, str]
    base_model: str | None
    dataset: str | None
    is_adapter: bool
    source: Source
    settings: Mapping[str, Any]
    objectives: Sequence[str]
    steps: int
    rollouts: int
    log_history: Sequence[Mapping[str, Any]]
    tags: Sequence[str]
    custom_parts: Iterable[str]
    warm_start: str | None

    def __str__(self) -> str:
        header = ModelCardData(
            base_model=self.base_model,
            datasets=self.dataset,
            library_name="peft" if self.is_adapter else "transformers",
            pipeline_tag="text-generation",
            tags=list(self.tags),
        )
        origin = f" from {plain(self.base_model)}" if self.base_model else ""
        expert = "trained-with-expert-feedback" in self.tags
        suite = suite_code(self.source)
        imports = f"\nfrom trl_agents.envs import {type(self.source).__name__}" if suite else ""
        making = f"suite = {suite}\n" if suite else ""
        playing = 'suite, suite.tasks("test").select(range(8))' if suite else "environment_factory, tasks"
        parts = "".join(f", {name}=..." for name in self.custom_parts)
        settings = [(name, value) for name, value in self.settings.items() if value is not None]
        versions = ", ".join(f"{package} {version(package)}" for package in ("trl", "transformers", "torch"))
        objectives = f"on the objectives {plain(', '.join(self.objectives))}"
        method = objectives
        citation = ""
        warm = f" That followed a warm start: {plain(self.warm_start)}." if self.warm_start else ""
        if self.method == "Imitation":
            method = f"by {plain(self.warm_start)}"
            warm = ""
        elif self.method != "Agent":
            source = f', the method of "{self.paper["title"]}"' if self.paper else ""
            method = f"with {plain(self.method)}{source}"
            if len(self.objectives) > 1:
                method += f", {objectives}"
        if self.paper:
            citation = f"\n## Citation\n\n```bibtex\n{self.paper['citation']}\n```\n"
        return f"""---
{header.to_yaml()}
---

# {plain(self.name)}

An agent for {plain(describe(self.source))}. It is {"an adapter" if self.is_adapter else "a model"}
trained{origin} {method},
for {self.rollouts} rollouts and {self.steps} updates.{warm}
{"Its critic drew on the environment's expert, so it did not learn from rewards alone." if expert else ""}

## Measured success

{self._results()}

## Run it

```python
from trl_agents import Agent{imports}

{making}agent = Agent.from_pretrained({self.repository!r}{parts})
episodes = agent.play({playing})
```

## Settings

{table(("setting", "value"), settings)}

Trained with trl_agents {__version__}, {versions}.
{citation}"""

    def write(self, folder: Path) -> None:
        """Write README.md, or MODEL_CARD.md if the folder's README.md is someone else's text."""
        text = str(self)
        name = "MODEL_CARD.md" if holds_someones_readme(folder) else "README.md"
        write_text(folder / name, text + _SEAL.format(checksum([text])))

    def _results(self) -> str:
        """Return a table of the latest metrics for the training tasks and for each evaluation set."""
        rows = {}
        for line in self.log_history:
            for prefix in (key.removesuffix("episode_length") for key in line if key.endswith("episode_length")):
                tasks = "training tasks (mean of the last logged rollouts)"
                if prefix:
                    tasks = f"{prefix[:-1]} (temperature {self.settings['eval_temperature']:g})"
                crashed = round(line.get(f"{prefix}dropped_episodes", 0))
                episodes = round(line[f"{prefix}episodes"]) + crashed
                figures = {name: line.get(prefix + name) for name in ("success_rate", "score", "reward")}
                shown = ["unknown" if value is None else f"{value:.3f}" for value in figures.values()]
                rows[prefix] = [
                    tasks,
                    line["step"],
                    f"{episodes} ({crashed} crashed)" if crashed else episodes,
                    *shown,
                ]
        header = ("measured on", "at update", "episodes", "success", "score", "reward")
        results = table(header, rows.values()) if rows else ""
        note = "" if rows.keys() - {""} else "It has not been evaluated on held-out tasks."
        return f"{results}\n\n{note}".strip()


def holds_someones_readme(folder: Path) -> bool:
    """Whether `folder` has a README.md other than an unedited model card of ours."""
    path = folder / "README.md"
    if not path.exists():
        return False
    content = path.read_text(encoding="utf-8", errors="replace")
    text = content.rpartition(_SEAL.partition("{")[0])[0]
    return not (content == text + _SEAL.format(checksum([text])) or _UNSEALED_CARD.fullmatch(content))


def describe(source: Source) -> str:
    if isinstance(source, Mix):
        return f"a mix of {', '.join(map(describe, source.factories.values()))}"
    if isinstance(source, Functions):
        return "tool calls" if source.tools else "replies to prompts"
    name = name_of(unwrapped(source))
    suite = suite_code(source)
    if suite:
        return suite
    return f"the environment {name}" if re.fullmatch(r"\w+", name) else "a custom environment"

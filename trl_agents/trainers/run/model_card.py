"""The model card: what was trained, on what, how well it did, and how to run it."""

import re
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from importlib.metadata import version
from typing import Any

from huggingface_hub import ModelCardData

from trl_agents._utils.cards import plain, table
from trl_agents._utils.references import name_of, unwrapped
from trl_agents._utils.version import __version__
from trl_agents.envs.mix import Mix, Source, suite_code


@dataclass(frozen=True)
class ModelCard:
    """Its `str` is the card.

    Attributes:
        base_model: Its name on the Hub, or None if it came from a folder, whose path is nobody's business.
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
        # A method's own options could hold anything, such as a judge's address.
        settings = [(name, value) for name, value in settings if name != "credit_options"]
        versions = ", ".join(f"{package} {version(package)}" for package in ("trl", "transformers", "torch"))
        method, citation = f"on the objectives {plain(', '.join(self.objectives))}", ""
        warm = f" That followed a warm start: {plain(self.warm_start)}." if self.warm_start else ""
        if self.method == "Imitation":
            method, warm = f"by {plain(self.warm_start)}", ""
        elif self.method != "Agent":
            source = f', the method of "{self.paper["title"]}"' if self.paper else ""
            method = f"with {plain(self.method)}{source}" + f", {method}" * (len(self.objectives) > 1)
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

    def _results(self) -> str:
        """The latest figure under each name."""
        rows = {}
        for line in self.log_history:
            for prefix in (key.removesuffix("success_rate") for key in line if key.endswith("success_rate")):
                tasks = (
                    f"{prefix[:-1]} (temperature {self.settings['eval_temperature']:g})"
                    if prefix
                    else "training tasks (mean of the last logged rollouts)"
                )
                score = line.get(f"{prefix}score")
                rows[prefix] = (
                    tasks,
                    line["step"],
                    round(line[f"{prefix}episodes"]),
                    f"{line[f'{prefix}success_rate']:.3f}",
                    "" if score is None else f"{score:.3f}",
                )
        note = "" if rows.keys() - {""} else "It has not been evaluated on held-out tasks."
        results = table(("measured on", "at update", "episodes", "success", "score"), rows.values()) if rows else ""
        return f"{results}\n\n{note}".strip()


def describe(source: Source) -> str:
    if isinstance(source, Mix):
        return f"a mix of {', '.join(map(describe, source.factories.values()))}"
    name = name_of(unwrapped(source))
    return suite_code(source) or (f"the environment {name}" if re.fullmatch(r"\w+", name) else "a custom environment")

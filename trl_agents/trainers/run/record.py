"""What is recorded of a run: with its weights, in its progress file, and on its model card."""

import json
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from peft import PeftModel

from trl_agents._utils.fingerprints import fingerprint
from trl_agents._utils.references import name_of
from trl_agents.credit.lookup import label_of
from trl_agents.envs.mix import Source
from trl_agents.models.head import transformers_model
from trl_agents.policy.modes.base import Mode
from trl_agents.policy.settings import AGENT_FILE, read_agent_file
from trl_agents.rollout.judges import Judges
from trl_agents.trainers.agent_config import AgentConfig
from trl_agents.trainers.run.files import has_optimizer_state
from trl_agents.trainers.run.identity import Identity
from trl_agents.trainers.run.model_card import ModelCard
from trl_agents.trainers.task_sampling import HalfSolvedSampler
from trl_agents.trainers.tasks import tasks_checksum

# Inherited settings that change what is learnt, beside those in a run's identity.
_ALSO_COMPARED = (
    *("epsilon", "epsilon_high", "delta", "use_bias_correction_kl", "max_grad_norm", "max_completion_length"),
    *("entropy_coef_delta", "entropy_coef_min", "entropy_coef_max", "max_steps", "num_train_epochs"),
    *("lr_scheduler_type", "lr_scheduler_kwargs", "warmup_steps", "chat_template_kwargs", "use_vllm", "bf16", "fp16"),
)
# Of those, these follow the length of a run, its hardware or its rewards.
_ROUTINE = ("max_steps", "num_train_epochs", "use_vllm", "bf16", "fp16", "entropy_coef_delta", "entropy_coef_max")


@dataclass(frozen=True)
class History:
    """The rollouts, the updates and the log lines that lie behind a model's weights."""

    rollouts: int
    steps: int
    log: Sequence[Mapping[str, Any]]

    @classmethod
    def of(cls, state: Any, rollouts: int, best_loaded_at: int | None) -> "History":
        if best_loaded_at is None:
            return cls(rollouts, state.global_step, state.log_history)
        best = read_agent_file(Path(state.best_model_checkpoint, AGENT_FILE))
        earlier = [line for line in state.log_history[:best_loaded_at] if line["step"] <= best["steps"]]
        later = [line | {"step": best["steps"]} for line in state.log_history[best_loaded_at:]]
        return cls(best["rollouts"], best["steps"], earlier + later)


@dataclass
class RunRecord:
    """
    Attributes:
        objectives: Their names.
        custom_parts: The names of the trainer's arguments that are code, and that an `Agent` needs again.
        warm_start: What the model was taught before reinforcement learning, in words, if it was.
        base_model: The name of the model that the first of a chain of runs started from.
        keeps_plain_defaults: The run was begun by release 792a64c, which chose no defaults.
    """

    method: str
    paper: Mapping[str, str]
    args: AgentConfig
    source: Source
    model: Any
    tasks: Any
    objectives: Sequence[str]
    custom_parts: Mapping[str, str]
    warm_start: str | None
    base_model: str | None
    keeps_plain_defaults: bool = False
    parts: dict[str, Any] = field(default_factory=dict)
    fingerprints: dict[str, str] = field(default_factory=dict)
    _checksum: tuple[Any, str] = (None, "")

    def describe_parts(self, objectives: Sequence[Any], task_sampler: object, judges: Judges | None) -> None:
        """Note what else of the trainer's arguments tells this run from another."""
        weights = [float(objective.weight) for objective in objectives]
        sampler = (
            repr(task_sampler)
            if isinstance(task_sampler, HalfSolvedSampler)
            else task_sampler and name_of(task_sampler)
        )
        self.parts = {"task_sampler": sampler, "objective_weights": None if weights == [1] else weights}
        if judges:
            self.parts["reward_funcs"] = dict(zip(judges.names, judges.weights, strict=True))

    def note_code(self, **parts: object) -> None:
        """Note the trainer's arguments that are functions or objects, so that other ones show on resuming."""
        for name, part in parts.items():
            listed = part if isinstance(part, list | tuple) else [part] * (part is not None)
            self.fingerprints[name] = ", ".join(map(fingerprint, listed))

    def take_up(self, saved: Mapping[str, Any]) -> None:
        """Take over a checkpoint's origin, and what was chosen for the settings that are unset."""
        self.keeps_plain_defaults = "chosen" not in saved
        vars(self).update({name: saved[name] for name in ("warm_start", "base_model") if name in saved})
        plain = self.args.open_defaults()
        chosen = saved.get("chosen", plain)
        self.args.choose(**{name: chosen[name] for name in plain.keys() & chosen.keys()})

    def changes_since(self, checkpoint: Path, saved: Mapping[str, Any]) -> list[str]:
        """Return what will differ from the checkpoint's run, in words. Raise if it is another run's."""
        changes = self._identity().changes_since(checkpoint, saved)
        if saved.get("tasks", self._tasks_checksum()) != self._tasks_checksum():
            raise ValueError(
                f"`train_dataset` has other tasks, or another order, than {checkpoint} was trained with, so that is "
                "another run's. Keep them, or start a new run with the checkpoint as its `model`."
            )
        told = " ".join(changes)
        for name, now in self._details().items():
            if (old := saved.get("details", {}).get(name, now)) != now and f"`{name}`" not in told:
                is_edited = name in self.fingerprints and old.partition(" ")[0] == now.partition(" ")[0]
                how = "has other code or options" if is_edited else f"was {old or None} and is now {now or None}"
                changes.append(f"`{name}` {how}")
        changes += [
            f"its file {name} is missing" for name in saved.get("files", ()) if not (checkpoint / name).exists()
        ]
        afresh = "the optimizer starts afresh, since its state was not saved"
        return changes if has_optimizer_state(checkpoint) else [*changes, afresh]

    def agent_file(self, mode: Mode, history: History, autocasts: bool) -> dict[str, Any]:
        """Return the content of `agent_config.json`."""
        args = self.args
        precision = "bfloat16" if args.bf16 else "float16" if args.fp16 else None
        return {
            "rollouts": history.rollouts,
            "steps": history.steps,
            "seed": args.seed,
            **vars(mode.settings),
            **self.custom_parts,
            "eos_token_ids": sorted(mode.chat.stop_ids),
            "architecture": type(transformers_model(self.model)).__name__,
            "dtype": str(self.model.dtype).removeprefix("torch."),
            "autocast": precision if autocasts else None,
            "warm_start": self.warm_start,
            "base_model": self._base_model(),
            **({} if self.keeps_plain_defaults else {"chosen": self._chosen()}),
            **vars(self._identity()),
            "tasks": self._tasks_checksum(),
            "details": self._details(),
        }

    def description(self) -> dict[str, Any]:
        """Return what `trl-agents report` tells runs apart by."""
        args, identity = self.args, self._identity()
        settings = {"model": self._base_model(), **identity.run, **identity.settings}
        settings |= {name: getattr(args, name) for name in _ALSO_COMPARED} | {**self.custom_parts}
        return {
            "run_name": args.run_name if args.run_name != args.output_dir else None,
            "warm_start": self.warm_start,
            "settings": settings | dict.fromkeys(self._chosen(), "auto"),
        }

    def card(
        self, history: History, repository: str, name: str | None, dataset: str | None, tags: Iterable[str]
    ) -> ModelCard:
        base = self.model.config.name_or_path
        method, paper = self.method, self.paper
        if (credit := getattr(self.args, "credit_method", "shadow")) != "shadow":
            method, paper = label_of(credit), {}
            tags = [method.lower() if tag == self.method.lower() else tag for tag in tags]
        return ModelCard(
            name=name or repository.rpartition("/")[2],
            repository=repository,
            method=method,
            paper=paper,
            base_model=base if base and not Path(base).exists() else None,
            dataset=dataset,
            is_adapter=isinstance(self.model, PeftModel),
            source=self.source,
            settings=self._identity().settings,
            objectives=self.objectives,
            steps=history.steps,
            rollouts=history.rollouts,
            log_history=history.log,
            tags=list(dict.fromkeys(tags)),
            custom_parts=self.custom_parts,
            warm_start=self.warm_start,
        )

    def _identity(self) -> Identity:
        identity = Identity.of(self.method, self.model, self.args, self.source, self.tasks, self.objectives)
        return replace(identity, settings={**identity.settings, **self.parts})

    def _details(self) -> dict[str, Any]:
        """What else changes what is learnt, as it reads after a trip through JSON."""
        inherited = {name: getattr(self.args, name) for name in _ALSO_COMPARED if name not in _ROUTINE}
        return json.loads(json.dumps(inherited, default=str)) | self.fingerprints

    def _tasks_checksum(self) -> str:
        if self._checksum[0] is not self.tasks:
            self._checksum = self.tasks, tasks_checksum(self.tasks)
        return self._checksum[1]

    def _base_model(self) -> str:
        return self.base_model or Path(self.model.config.name_or_path).name

    def _chosen(self) -> dict[str, Any]:
        return {name: value for name, value in self.args.chosen.items() if self.args.left_unset(name)}

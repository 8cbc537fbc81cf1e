"""What is recorded of a run: with its weights, in its progress file, and on its model card."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field, fields
from pathlib import Path
from typing import Any

from datasets import Dataset
from peft import PeftModel

from trl_agents._utils.fingerprints import fingerprint, options_checksum
from trl_agents._utils.hashing import checksum
from trl_agents._utils.references import name_of, unwrapped
from trl_agents.credit.lookup import label_of
from trl_agents.envs.mix import code_of, factories_of, suite_code
from trl_agents.models.adapters import BASE_FOLDER
from trl_agents.models.head import transformers_model
from trl_agents.objectives.base import Objective
from trl_agents.policy.modes.base import Mode
from trl_agents.policy.origin import Origin
from trl_agents.policy.settings import AGENT_FILE, read_agent_file
from trl_agents.rollout.judges import Judges
from trl_agents.trainers.agent_config import AgentConfig
from trl_agents.trainers.hindsight_config import HINDSIGHT_OPTIONS
from trl_agents.trainers.options import declaration_of
from trl_agents.trainers.parts import Parts
from trl_agents.trainers.run.files import has_optimizer_state
from trl_agents.trainers.run.identity import Identity, saved_settings, settings_with
from trl_agents.trainers.run.model_card import ModelCard
from trl_agents.trainers.run.starting_weights import StartingWeights
from trl_agents.trainers.task_sampling import HalfSolvedSampler
from trl_agents.trainers.tasks import describe_tasks, tasks_checksum


@dataclass(frozen=True)
class Method:
    """A trainer's method, and the title and citation of its paper, if it has one."""

    name: str
    paper: Mapping[str, str] = field(default_factory=dict)


@dataclass(frozen=True)
class History:
    """The rollouts, updates and log lines that produced a model's weights."""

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


class RunRecord:
    """Describes a run for its saved files. It holds only redacted settings, names and checksums.

    Attributes:
        tasks: The trainer's `train_dataset`.
        warm_start: A description of the supervised training that preceded reinforcement learning, or None.
        has_own_base: The model is an adapter whose base model has to be saved with it, since no files hold that.
    """

    def __init__(
        self,
        method: Method,
        args: AgentConfig,
        model: Any,
        tasks: Dataset,
        *,
        parts: Parts,
        objectives: Sequence[Objective],
        judges: Judges | None,
        origin: Origin,
        weights: StartingWeights,
    ) -> None:
        self._method = method
        self._args = args
        self._model = model
        self.tasks = tasks
        self._parts = parts
        self._objectives = objectives
        self._judges = judges
        self._weights = weights
        self.warm_start: str | None = origin.agent_file.get("warm_start")
        self._base_name = Path(model.config.name_or_path).name
        # An adapter's config cannot name a subfolder, and a base that came with an adapter stays with it.
        can_be_named = not args.loading_options.get("subfolder") and self._base_name != BASE_FOLDER
        self.has_own_base = isinstance(model, PeftModel) and not (weights.are_in_files and can_be_named)
        # `_base_model` names the first model in a chain of runs. `_start_model` also reflects the runs since.
        self._base_model = origin.agent_file.get("base_model") or self._base_name
        self._start_model = self._checksum_of_start(origin)
        self._adapted_layers = _describe_trained_layers(model)
        self._checksummed_tasks: tuple[Dataset | None, str] = (None, "")

        environments = parts.environments
        factories = list(map(code_of, factories_of(environments)))
        code = parts.tools or factories
        if parts.further_tools:
            code = [*factories, *parts.further_tools]
        self._fingerprints: dict[str, str] = {}
        self._options: dict[str, str] = {}
        self.record_callable("environment_factory", None if suite_code(environments) else code)
        self.record_callable("credit_method", getattr(getattr(args, "credit_method", None), "function", None))
        for name in ("prompt_builder", "action_parser", "state_key", "task_sampler", "objectives"):
            self.record_callable(name, getattr(parts, name))
        self.record_callable("reward_funcs", list(judges.functions) if judges else None)

    def record_callable(self, name: str, part: object) -> None:
        """Fingerprint an argument (a function, an object or a list of them), so that a change shows on resuming."""
        listed = [one for one in (part if isinstance(part, list | tuple) else [part]) if one is not None]
        self._fingerprints[name] = ", ".join(map(fingerprint, listed))
        self._options[name] = checksum(map(options_checksum, listed))[:8]

    def adopt_checkpoint(self, saved: Mapping[str, Any]) -> None:
        """Adopt a checkpoint's origin, and its values for the settings that are unset."""
        self.warm_start = saved.get("warm_start", self.warm_start)
        self._base_model = saved.get("base_model", self._base_model)
        self._start_model = saved.get("start_model", self._start_model)
        values = saved_settings(saved)
        self._args.fill_unset(**{name: values.get(name, plain) for name, plain in self._args.fallbacks().items()})

    def changes_since(self, checkpoint: Path, saved: Mapping[str, Any]) -> list[str]:
        """Describe what differs from the checkpoint's run. Raise if the checkpoint belongs to a different run."""
        changes = self._identity().changes_since(checkpoint, saved, self._args, self._base_name)
        if saved.get("tasks", self._tasks_checksum()) != self._tasks_checksum():
            raise ValueError(
                f"`train_dataset` has other tasks, or another order, than {checkpoint} was trained with, so that is "
                "another run's. Keep them, or start a new run with the checkpoint as its `model`."
            )
        for name in saved.get("files", ()):
            if not (checkpoint / name).exists():
                changes.append(f"its file {name} is missing")
        if not has_optimizer_state(checkpoint):
            changes.append("the optimizer starts afresh, since its state was not saved")
        return changes

    def agent_file(self, mode: Mode, history: History, autocasts: bool) -> dict[str, Any]:
        """Return the content of `agent_config.json`."""
        args = self._args
        precision = None
        if args.bf16:
            precision = "bfloat16"
        elif args.fp16:
            precision = "float16"
        return {
            "rollouts": history.rollouts,
            "steps": history.steps,
            "seed": args.seed,
            **vars(mode.settings),
            **self._parts.for_the_agent,
            "eos_token_ids": sorted(mode.chat.stop_ids),
            "architecture": type(transformers_model(self._model)).__name__,
            "dtype": str(self._model.dtype).removeprefix("torch."),
            "autocast": precision if autocasts else None,
            "warm_start": self.warm_start,
            "base_model": self._base_model,
            "start_model": self._start_model,
            "has_own_base": self.has_own_base,
            "chosen": self._chosen(),
            **vars(self._identity()),
            "tasks": self._tasks_checksum(),
        }

    def description(self, eval_dataset: Dataset | Mapping[str, Dataset] | None) -> dict[str, Any]:
        """Return the description by which `trl-agents report` tells runs apart."""
        args = self._args
        identity = self._identity()
        settings = {"model": self._base_model, **identity.run, **identity.settings, **self._parts.for_the_agent}
        # `start_model` replaces `base_weights`, because it does not depend on the seed.
        settings.pop("base_weights", None)
        settings["start_model"] = self._start_model
        settings["train_dataset_checksum"] = self._tasks_checksum()
        settings["eval_dataset"] = _describe_eval_dataset(eval_dataset)
        settings |= {f"{name}_code": self._options[name] for name, value in identity.details.items() if value}
        return {
            "run_name": args.run_name if args.run_name != args.output_dir else None,
            "warm_start": self.warm_start,
            "settings": settings | dict.fromkeys(self._chosen(), "auto"),
        }

    def card(
        self, history: History, repository: str, name: str | None, dataset: str | None, tags: Iterable[str]
    ) -> ModelCard:
        base = self._model.config.name_or_path
        is_on_the_hub = base and not Path(base).exists() and not self.has_own_base
        method = self._method
        credit_method = getattr(self._args, "credit_method", "shadow")
        if credit_method != "shadow":
            method = Method(label_of(credit_method))
        return ModelCard(
            name=name or repository.rpartition("/")[2],
            repository=repository,
            method=method.name,
            paper=method.paper,
            base_model=base if is_on_the_hub else None,
            dataset=dataset,
            is_adapter=isinstance(self._model, PeftModel),
            source=self._parts.environments,
            settings=self._identity().settings,
            objectives=[objective.name for objective in self._objectives],
            steps=history.steps,
            rollouts=history.rollouts,
            log_history=history.log,
            tags=list(dict.fromkeys(["trl", "trl-agents", method.name.lower(), *tags])),
            custom_parts=self._parts.for_the_agent,
            warm_start=self.warm_start,
        )

    def _identity(self) -> Identity:
        args = self._args
        parts = self._parts
        names = [objective.name for objective in self._objectives]
        run = {
            "method": self._method.name,
            "objectives": ", ".join(names),
            "environment": suite_code(parts.environments),
            "train_dataset": describe_tasks(self.tasks),
            "peft_config": None,
            **settings_with(args, "refuse"),
            # Which of the two is the default depends on the versions and the hardware.
            "optim": args.optim.removesuffix("_fused"),
        }
        if isinstance(self._model, PeftModel):
            run["peft_config"] = _describe_adapter(self._model.active_peft_config)
            run["adapted_layers"] = self._adapted_layers
            run["base_weights"] = self._weights.checksum

        unused = {"optim"}
        if "hindsight" not in names:
            unused.update(HINDSIGHT_OPTIONS)
        settings = settings_with(args, "refuse", "tell", "ignore")
        settings = {name: value for name, value in settings.items() if name not in unused}
        settings["environment_factory"] = name_of(unwrapped(parts.environments))
        settings["task_sampler"] = name_of(parts.task_sampler) if parts.task_sampler else None
        if isinstance(parts.task_sampler, HalfSolvedSampler):
            settings["task_sampler"] = repr(parts.task_sampler)
        weights = [float(objective.weight) for objective in self._objectives]
        settings["objective_weights"] = None if weights == [1] else weights
        if self._judges:
            settings["reward_funcs"] = dict(zip(self._judges.names, self._judges.weights, strict=True))
        return Identity(run, settings, self._fingerprints)

    def _checksum_of_start(self, origin: Origin) -> str:
        """Return a checksum of the starting model that is the same for models that differ only in their seed."""
        if "run" in origin.agent_file:
            return origin.checksum()
        if self._model.config.name_or_path:
            return self._weights.checksum
        # Its weights are random.
        return checksum(str(getattr(one, "ds_shape", one.shape)) for one in self._model.parameters())

    def _tasks_checksum(self) -> str:
        if self._checksummed_tasks[0] is not self.tasks:
            self._checksummed_tasks = (self.tasks, tasks_checksum(self.tasks))
        return self._checksummed_tasks[1]

    def _chosen(self) -> dict[str, Any]:
        """Return the values that the trainer chose for this model and these tasks."""
        args = self._args
        names = [one.name for one in fields(args) if declaration_of(one).is_chosen and not args.is_given(one.name)]
        return {name: getattr(args, name) for name in names}


def _describe_adapter(config: Any) -> str:
    sizes = [f"{name}={getattr(config, name)}" for name in ("r", "lora_alpha") if hasattr(config, name)]
    return f"{type(config).__name__}({', '.join(sizes)})"


def _describe_trained_layers(model: Any) -> str:
    """Return the adapted layer types, such as "q_proj", and a checksum of the trainable parameters' names."""
    names = sorted(name for name, parameter in model.named_parameters() if parameter.requires_grad)
    kinds = sorted({name.partition(".lora_")[0].rpartition(".")[2] for name in names if ".lora_" in name})
    return f"{', '.join(kinds)} ({checksum(names)[:8]})"


def _describe_eval_dataset(tasks: Dataset | Mapping[str, Dataset] | None) -> str | None:
    if isinstance(tasks, Mapping):
        return ", ".join(f"{name}: {_describe_eval_dataset(part)}" for name, part in tasks.items())
    return None if tasks is None else f"{len(tasks)} tasks ({tasks_checksum(tasks)})"

"""What the agent trainers share: play a rollout, turn it into samples, and update on them."""

from abc import ABC, abstractmethod
from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, ClassVar, TypeVar

import torch
from accelerate.utils import gather_object
from datasets import Dataset
from peft import PeftConfig, PeftModel
from torch import Tensor, nn
from transformers import PreTrainedModel, PreTrainedTokenizerBase, TrainerCallback
from transformers.trainer_utils import TrainOutput

from trl_agents.envs.mix import ROUTING_COLUMN, Factories, Mix, Source, as_source
from trl_agents.episodes import Episode, Query
from trl_agents.policy.chat import ChatFormat
from trl_agents.policy.model_policies import ActionScorer, ChoosePolicy, GeneratePolicy
from trl_agents.policy.parsing import ActionParser, parse_action
from trl_agents.policy.prompts import PromptBuilder, Prompter, default_prompt
from trl_agents.policy.protocol import Policy
from trl_agents.policy.scoring import Scores, can_share_prefixes, score
from trl_agents.rollout.drops import check_drops
from trl_agents.rollout.metrics import episode_metrics
from trl_agents.rollout.roller import Assignment, Roller, assign_tasks
from trl_agents.rollout.stopwatch import Stopwatch
from trl_agents.rollout.worker_pool import make_pool
from trl_agents.rollout_format import write_rollout
from trl_agents.seeding import derive_seed
from trl_agents.trainers import run_files
from trl_agents.trainers.agent_config import AgentConfig
from trl_agents.trainers.batching import MicroBatch, Sample, cut_into_updates, micro_batches
from trl_agents.trainers.freezing import freeze_all_but_last_layers
from trl_agents.trainers.progress import resize_progress_bars
from trl_agents.trainers.trl_seam import GRPOSeam

Item = TypeVar("Item")


@dataclass(frozen=True)
class Lesson:
    """What a method makes of a rollout.

    Attributes:
        samples: What to train on.
        columns: Values to store with the rollout, one for each step of its episodes.
        metrics: Figures to log.
    """

    samples: Sequence[Sample]
    columns: Mapping[str, Any]
    metrics: Mapping[str, float]


class AgentTrainer(GRPOSeam, ABC):
    """The base of the agent trainers. A method supplies `learn_from` and `loss_terms`.

    Args:
        model: A model's name or path, or a causal language model.
        args: The settings.
        train_dataset: The tasks. Each row is passed to an environment's `reset` as keywords.
        eval_dataset: Tasks for `evaluate`, or a dict of named sets of them.
        environment_factory: Called with no arguments to make an environment. Or a dict of such factories, from which
            each task's `environment` column picks one.
        processing_class: The tokenizer, if it is not the model's own.
        callbacks: As in `Trainer`.
        optimizers: As in `Trainer`.
        quantization_config: As in `GRPOTrainer`.
        peft_config: Trains an adapter, such as LoRA, in place of the whole model.
        prompt_builder: From a `Situation` to a string or a list of chat messages.
        action_parser: From a reply and the admissible actions to a `ParsedAction`, an action or None.
    """

    config_class: ClassVar[type[AgentConfig]]

    def __init__(
        self,
        model: str | PreTrainedModel,
        args: AgentConfig | None = None,
        train_dataset: Dataset | None = None,
        eval_dataset: Dataset | Mapping[str, Dataset] | None = None,
        *,
        environment_factory: Factories,
        processing_class: PreTrainedTokenizerBase | None = None,
        callbacks: list[TrainerCallback] | None = None,
        optimizers: tuple[Any, Any] = (None, None),
        quantization_config: Any = None,
        peft_config: PeftConfig | None = None,
        prompt_builder: PromptBuilder | None = None,
        action_parser: ActionParser | None = None,
    ) -> None:
        args = self.config_class(f"outputs/{self.method_name.lower()}") if args is None else args
        if not isinstance(args, self.config_class):
            raise TypeError(f"`args` is a {type(args).__name__}. Pass a {self.config_class.__name__}.")
        args.check()
        source = as_source(environment_factory)
        if action_parser and args.action_mode == "choose":
            raise ValueError('`action_parser` is set, but with `action_mode="choose"` there is no reply to parse.')
        if args.trainable_layers and (peft_config or isinstance(model, PeftModel)):
            raise ValueError("`trainable_layers` is for full training. With LoRA, use its `layers_to_transform`.")
        _check_tasks("train_dataset", train_dataset, source)
        for tasks in eval_dataset.values() if isinstance(eval_dataset, Mapping) else [eval_dataset]:
            if tasks is not None:
                _check_tasks("eval_dataset", tasks, source)
        pool = make_pool(source, args.environment_workers, args.environment_timeout)

        super().__init__(
            str(model) if isinstance(model, Path) else model,
            args,
            train_dataset,
            eval_dataset=eval_dataset,
            processing_class=processing_class,
            callbacks=callbacks,
            optimizers=optimizers,
            quantization_config=quantization_config,
            peft_config=peft_config,
        )
        if args.trainable_layers:
            freeze_all_but_last_layers(self.model, args.trainable_layers)
        tokenizer = getattr(self.processing_class, "tokenizer", self.processing_class)
        chat = ChatFormat(tokenizer, self.eos_token_ids, args.chat_template_kwargs)
        self.prompter = Prompter(chat, prompt_builder or default_prompt, args.max_prompt_length)
        self._action_parser = action_parser or parse_action
        episodes_here = -(-args.tasks_per_rollout * args.num_generations // self.accelerator.num_processes)
        at_once = max(episodes_here, args.per_device_eval_batch_size)
        self._source = source
        self.roller = Roller(
            pool, args.max_episode_steps, args.history_length, at_once, args.max_dropped_rate, args.action_mode
        )
        # Decided when the first episodes are played: the check needs the model's weights in one piece.
        self._share_prefixes: bool | None = None if args.share_prefixes else False
        self._sums: dict[str, Tensor | float] = defaultdict(float)

    @abstractmethod
    def learn_from(self, episodes: Sequence[Episode], stopwatch: Stopwatch) -> Lesson:
        """Turn the episodes of all ranks into samples. Every rank must come to the same result."""

    @abstractmethod
    def loss_terms(self, model: nn.Module, batch: MicroBatch) -> dict[str, Tensor]:
        """Return "loss", and any figures to log, each summed over the units of the micro-batch."""

    def train(self, resume_from_checkpoint: str | Path | bool | None = None, **kwargs: Any) -> TrainOutput:
        """Train. `resume_from_checkpoint` is a checkpoint's folder, or True for the newest in the output folder."""
        checkpoint, rollouts = self.check_start(resume_from_checkpoint)
        self.progress.restart(rollouts)
        try:
            return super().train(checkpoint, **kwargs)
        finally:
            self.roller.pool.close()

    def check_start(self, resume_from_checkpoint: str | Path | bool | None = None) -> tuple[str | None, int]:
        """Raise what `train` would raise on starting. Return the checkpoint to resume, and the rollouts it has had."""
        resume = self.args.resume_from_checkpoint if resume_from_checkpoint is None else resume_from_checkpoint
        checkpoint = run_files.starting_checkpoint(Path(self.args.output_dir), resume)
        # Or a fast rank's first files would look like another run to a slow one.
        self.accelerator.wait_for_everyone()
        if checkpoint is None:
            return None, 0
        rollouts, steps = run_files.read_position(checkpoint, self.args)
        if self.progress.plan.expected_steps(rollouts, steps, 1) <= steps:
            raise ValueError(
                f"{checkpoint} has had {rollouts} rollouts and {steps} steps, which is the whole run. Raise "
                "`max_rollouts` or `max_steps` to train on."
            )
        return str(checkpoint), rollouts

    def training_step(self, model: nn.Module, inputs: Any, num_items_in_batch: Any = None) -> Tensor:
        """Compute one update's gradient, after playing a new rollout if the last one is used up."""
        if self.progress.at_boundary:
            self._roll_out()
        update, args, stopwatch = self.progress.next_update(), self.args, Stopwatch()
        ranks = self.accelerator.process_index, self.accelerator.num_processes
        self._sums.clear()
        with stopwatch("update"):
            batches = micro_batches(
                update, args.per_device_train_batch_size, args.max_packed_tokens, bool(self._share_prefixes), *ranks
            )
            loss = self.accumulate_gradients(model, batches)
            totals = self.accelerator.reduce(torch.stack([loss, *map(torch.as_tensor, self._sums.values())]), "mean")
            if not totals[0].isfinite():
                raise FloatingPointError(
                    f"The loss is {float(totals[0])} at step {self.state.global_step + 1}. Lower `learning_rate`."
                )
        self.record({**dict(zip(self._sums, totals[1:].tolist(), strict=True)), **stopwatch.metrics()})
        return loss

    def compute_loss(self, model: nn.Module, inputs: MicroBatch, *_: Any, **__: Any) -> Tensor:
        """A micro-batch's share of the update's loss."""
        with self.accelerator.autocast():
            terms = self.loss_terms(model, inputs)
        for name, term in terms.items():
            if name != "loss":
                self._sums[name] += term.detach() * inputs.weight
        return terms["loss"] * inputs.weight

    def score_queries(self, model: nn.Module, queries: Sequence[Query], **kwargs: Any) -> list[Scores]:
        """One forward pass, over a prefix tree if the model can take one."""
        return score(model, queries, bool(self._share_prefixes), **kwargs)

    def action_scorer(self, model: nn.Module) -> ActionScorer:
        """A scorer for the model that `acting_model` gives."""
        shared = bool(self._share_prefixes)
        return ActionScorer(model, self.args.per_device_eval_batch_size, shared, self.args.max_packed_tokens)

    def own_share(self, items: Sequence[Item]) -> Sequence[Item]:
        """This rank's part of some work. Parts are contiguous, so that a group's like prompts meet on one rank."""
        rank, ranks = self.accelerator.process_index, self.accelerator.num_processes
        return items[len(items) * rank // ranks : len(items) * (rank + 1) // ranks]

    def evaluate(
        self,
        eval_dataset: Dataset | Mapping[str, Dataset] | str | None = None,
        ignore_keys: list[str] | None = None,
        metric_key_prefix: str = "eval",
    ) -> dict[str, float]:
        """Play each task at `eval_temperature`, with the same seeds every time, and return the episodes' metrics."""
        tasks = self.eval_dataset if eval_dataset is None else eval_dataset
        if isinstance(tasks, str):
            tasks = self.eval_dataset[tasks]
        if isinstance(tasks, Mapping):
            results = [self.evaluate(part, ignore_keys, f"{metric_key_prefix}_{name}") for name, part in tasks.items()]
            return {name: value for result in results for name, value in result.items()}
        _check_tasks("eval_dataset", tasks, self._source)

        args, stopwatch = self.args, Stopwatch()
        seed = derive_seed(args.seed, "evaluation")
        assignments = assign_tasks(tasks, range(len(tasks)), args.num_generations_eval or 1, seed)
        try:
            with stopwatch("evaluation"):
                episodes = self._play(assignments, args.eval_temperature, Stopwatch())
        finally:
            if not self.is_in_train:
                self.roller.pool.close()
        figures = {**episode_metrics(episodes, len(assignments)), "runtime": stopwatch.metrics()["time/evaluation"]}
        metrics = {f"{metric_key_prefix}_{name}": value for name, value in figures.items()}
        self.log_evaluation(metrics)
        self.control = self.callback_handler.on_evaluate(args, self.state, self.control, metrics)
        return metrics

    def predict(self, *_: Any, **__: Any) -> None:
        raise TypeError(f"{type(self).__name__} has no labels to predict. Call `evaluate(tasks)` to play tasks.")

    def save_model(self, output_dir: str | None = None, _internal_call: bool = False) -> None:
        """Save the model or adapter, its tokenizer, and the settings under which it acts."""
        if self.args.should_save:
            folder = Path(output_dir or self.args.output_dir)
            folder.mkdir(parents=True, exist_ok=True)
            run_files.write_agent_file(folder, self.args, self.progress.rollouts, self.state.global_step)
        super().save_model(output_dir, _internal_call)

    def _roll_out(self) -> None:
        args, plan, number, stopwatch = self.args, self.progress.plan, self.progress.rollouts, Stopwatch()
        seed, first_group = derive_seed(args.seed, "rollout", number), number * args.tasks_per_rollout
        assignments = assign_tasks(self.train_dataset, plan.task_rows(number), args.num_generations, seed, first_group)
        episodes = self._play(assignments, args.temperature, stopwatch)
        lesson = self.learn_from(episodes, stopwatch)
        if args.save_rollouts and self.is_world_process_zero():
            with stopwatch("saving"):
                write_rollout(Path(args.output_dir, run_files.ROLLOUT_FOLDER), number, episodes, lesson.columns)

        count = plan.updates_for(len(lesson.samples))
        updates = [
            update
            for iteration in range(args.num_iterations)
            for update in cut_into_updates(lesson.samples, count, derive_seed(seed, "updates", iteration))
        ]
        self.progress.begin_rollout(updates, args, self.state)
        resize_progress_bars(self.callback_handler.callbacks, self.state.max_steps)
        self.record({**episode_metrics(episodes, len(assignments)), **lesson.metrics, **stopwatch.metrics()})

    def _play(self, assignments: Sequence[Assignment], temperature: float, stopwatch: Stopwatch) -> list[Episode]:
        """Play this rank's share, and return the episodes of all ranks in the order of `assignments`."""
        with self.acting_model() as model:
            if self._share_prefixes is None:
                self._share_prefixes = can_share_prefixes(model)
            policy = self._policy(model, temperature)
            played = self.roller.play(self.own_share(assignments), policy, stopwatch, out_of=len(assignments))
        check_drops(gather_object(played.dropped), len(assignments), self.args.max_dropped_rate)
        return gather_object(played.episodes)

    def _policy(self, model: nn.Module, temperature: float) -> Policy:
        args = self.args
        if args.action_mode == "choose":
            return ChoosePolicy(self.action_scorer(model), self.prompter, temperature)
        limits = args.per_device_eval_batch_size, args.max_completion_length
        return GeneratePolicy(model, self.prompter, self._action_parser, temperature, *limits)


def _check_tasks(name: str, tasks: Dataset | None, source: Source) -> None:
    if not isinstance(tasks, Dataset):
        raise TypeError(
            f'`{name}` is {tasks!r:.60}. Pass a `datasets.Dataset` with one row for each task, such as `suite.tasks("'
            'train")` or `Dataset.from_list(rows)`.'
        )
    if not len(tasks):
        raise ValueError(f"`{name}` has no tasks.")
    if isinstance(source, Mix):
        for kind in tasks.unique(ROUTING_COLUMN) if ROUTING_COLUMN in tasks.column_names else [None]:
            source.route({ROUTING_COLUMN: kind})

"""What the agent trainers share: play a rollout, turn it into samples, and update on them."""

import logging
from abc import ABC, abstractmethod
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import closing, contextmanager, nullcontext
from dataclasses import dataclass
from pathlib import Path
from typing import Any, ClassVar

import torch
from datasets import Dataset
from peft import PeftConfig, PeftModel
from torch import Tensor, nn
from transformers import PreTrainedModel, PreTrainedTokenizerBase, TrainerCallback
from transformers.trainer_utils import TrainOutput

from trl_agents._utils.errors import Interrupted
from trl_agents._utils.hashing import derive_seed
from trl_agents._utils.ranks import gather, on_first_rank, rank_and_count, sole_writer
from trl_agents._utils.references import name_of
from trl_agents.envs.mix import Factories, Source, as_source
from trl_agents.episodes import Episode, Query, Response
from trl_agents.models.freezing import freeze_all_but_last_layers, thaw
from trl_agents.objectives.batching import MicroBatch, Sample, cut_into_updates, micro_batches
from trl_agents.policy.actor import Actor
from trl_agents.policy.parsing import ActionParser
from trl_agents.policy.prompts import PromptBuilder
from trl_agents.policy.protocol import random_policy
from trl_agents.policy.settings import AGENT_FILE, CUSTOM_PARTS, ActingSettings, read_agent_file
from trl_agents.rollout.loop import assign_tasks, evaluation_assignments
from trl_agents.rollout.metrics import episode_metrics
from trl_agents.rollout.stopwatch import Stopwatch
from trl_agents.rollout.worker_pool import make_pool
from trl_agents.storage.format import rollout_path, write_episodes
from trl_agents.storage.progress import PROGRESS_FILE, ProgressLog
from trl_agents.trainers import defaults, preflight
from trl_agents.trainers.agent_config import AgentConfig
from trl_agents.trainers.calibration import (
    TRIAL_STEPS,
    TRIAL_TASKS,
    calibrate,
    choose_before_loading,
    describe_choices,
)
from trl_agents.trainers.player import Player
from trl_agents.trainers.run import files as run_files
from trl_agents.trainers.run.finiteness import check_deepspeed_step, check_gradients, check_loss
from trl_agents.trainers.run.origin import origin_of, remember_origin
from trl_agents.trainers.run.plan import RunPlan
from trl_agents.trainers.run.progress import resize_progress_bars
from trl_agents.trainers.run.publishing import Publishing
from trl_agents.trainers.run.stopping import StopSignals, pass_on
from trl_agents.trainers.run.warning_signs import Warnings
from trl_agents.trainers.tasks import check_tasks, count_shared
from trl_agents.trainers.trl_seam import changed
from trl_agents.trainers.unset import make_plain

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class Lesson:
    """What a method makes of a rollout.

    Attributes:
        samples: What to train on.
        columns: Values to store with the rollout, one for each step of its episodes.
        metrics: Figures to log.
        credit_settings: What gave the credit in `columns`, if there is any. It is stored with them.
    """

    samples: Sequence[Sample]
    columns: Mapping[str, Any]
    metrics: Mapping[str, float]
    credit_settings: Mapping[str, Any] | None = None


class AgentTrainer(Publishing, ABC):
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
    sample_class: ClassVar[type[Sample]] = Sample
    needs_rewards = True
    supervised = False
    # Whether it plays episodes to learn from.
    plays = True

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
        model, source = str(model) if isinstance(model, Path) else model, as_source(environment_factory)
        self.signals, self.warnings, self._checked_tasks = StopSignals(), Warnings(), list[Dataset]()
        preflight.check_arguments(model, args, peft_config, prompt_builder, action_parser, eval_dataset)
        check_tasks("train_dataset", train_dataset, source)
        for tasks in eval_dataset.values() if isinstance(eval_dataset, Mapping) else [eval_dataset]:
            if tasks is not None:
                self._check_held_out(tasks, source, train_dataset)
        self._origin = origin_of(model, args.loading_options)
        self._source, self._parts = source, (prompt_builder, action_parser)
        self._custom_parts = {
            name: name_of(part) for name, part in zip(CUSTOM_PARTS, self._parts, strict=True) if part
        }
        for name in CUSTOM_PARTS:
            if self._origin.get(name) and name not in self._custom_parts:
                text = f"The model was trained with its own `{name}`, {self._origin[name]}, and this trainer has none."
                self.warnings.give(text, text)
        to_try = choose_before_loading(args, self._origin, prompt_builder, action_parser, len(train_dataset or ()))
        args.check()
        model = preflight.checked_model(model, self._origin, processing_class, args)
        self._pool = make_pool(source, args.environment_workers, args.environment_timeout, args.overlap_environments)
        if isinstance(model, nn.Module):
            if isinstance(model, PeftModel) and self._origin.get("warm_start") and peft_config:
                # The warm start's adapter is trained further.
                peft_config = None
            thaw(model)

        super().__init__(
            model,
            args,
            train_dataset,
            eval_dataset=eval_dataset,
            processing_class=processing_class,
            callbacks=callbacks,
            optimizers=optimizers,
            quantization_config=quantization_config,
            peft_config=peft_config,
        )
        self._sums: dict[str, Tensor | float] = defaultdict(float)
        make_plain(*optimizers)
        self._choose_for_model(to_try, has_optimizer=optimizers[0] is not None)
        self.progress_log = ProgressLog({})

    def sample_episodes(self) -> Sequence[Episode]:
        """A little random play of the first tasks, to see what the environment is like."""
        tasks, args = self.train_dataset, self.args
        rows = [place * len(tasks) // TRIAL_TASKS for place in range(TRIAL_TASKS)]
        assignments = assign_tasks(tasks, rows, 1, derive_seed(args.seed, "trial"))
        with closing(self._pool), changed(args, max_episode_steps=min(args.max_episode_steps, TRIAL_STEPS)):
            player = Player(self, self.actor, self._pool, self.signals, self.warnings)
            return player.play(assignments, nullcontext(random_policy), Stopwatch())

    @contextmanager
    def next_episodes(self, stopwatch: Stopwatch) -> Iterator[tuple[Sequence[Episode], Mapping[str, float]]]:
        """Play the next rollout. Gives the episodes of all ranks, and their metrics."""
        args, number = self.args, self.progress.rollouts
        seed, first_group = derive_seed(args.seed, "rollout", number), number * args.tasks_per_rollout
        rows = self.progress.plan.task_rows(number)
        assignments = assign_tasks(self.train_dataset, rows, args.num_generations, seed, first_group)
        with self.player.rollout(assignments, stopwatch) as (episodes, metrics):
            if not self.supervised:
                self.warnings.look_at(episodes, metrics, args, self.model, self.needs_rewards)
            yield episodes, metrics

    def reference_logps(self, queries: Iterable[Query]) -> dict[Query, Tensor]:
        """The starting model's token log-probabilities of each query's replies. The ranks share the work."""
        samples = [Sample(Response(query, 0, ()), 1) for query in queries]
        packing, own = self.actor.packing(self.args.per_device_train_batch_size), dict[Query, Tensor]()
        for batch in micro_batches(samples, packing, *rank_and_count()) if samples else ():
            with self.reference_model() as model:
                scores = self.actor.score(model, batch.queries, self.args.token_temperature)
            own.update((query, result.logps.cpu()) for query, result in zip(batch.queries, scores, strict=True))
        return {query: logps for share in gather(own) for query, logps in share.items()}

    @abstractmethod
    def learn_from(self, episodes: Sequence[Episode], stopwatch: Stopwatch) -> Lesson:
        """Turn the episodes of all ranks into samples. Every rank must come to the same result."""

    @abstractmethod
    def loss_terms(self, model: nn.Module, batch: MicroBatch) -> dict[str, Tensor]:
        """Return "loss", and any figures to log, each summed over the units of the micro-batch."""

    def train(self, resume_from_checkpoint: str | Path | bool | None = None, **kwargs: Any) -> TrainOutput:
        """Train. `resume_from_checkpoint` is a checkpoint's folder, or True for the newest in the output folder.

        Ctrl-C and SIGTERM bring a checkpoint first, and then have their usual effect.
        """
        with sole_writer(Path(self.args.output_dir)), self.signals.listening():
            start = self.check_start(resume_from_checkpoint)
            try:
                return self._train_from(*start, **kwargs)
            except Interrupted as stop:
                (number,) = stop.args
        pass_on(number)

    def check_start(self, resume: str | Path | bool | None = None) -> tuple[Path | None, run_files.Position]:
        """Raise what `train` would raise on starting. Return the checkpoint to resume, and how far it had come."""
        args = self.args
        args.check()
        for name, value in vars(self.actor.settings).items():
            if getattr(args, name) != value:
                raise ValueError(f"`{name}` was {value!r} when the trainer was made. Make a new one to change it.")
        wanted = args.resume_from_checkpoint if resume is None else resume
        checkpoint = on_first_rank(lambda: run_files.starting_checkpoint(Path(args.output_dir), wanted))
        if checkpoint is None:
            return None, run_files.Position()
        saved = read_agent_file(checkpoint / AGENT_FILE)
        # A checkpoint without "chosen" comes from a release whose defaults were fixed.
        chosen, self._keeps_plain_defaults = saved.get("chosen", args.open_defaults()), "chosen" not in saved
        self._origin = {
            **self._origin,
            **{name: saved[name] for name in ("warm_start", "base_model") if name in saved},
        }
        args.choose(**{name: chosen[name] for name in args.open_defaults().keys() & chosen.keys()})
        self._apply_settings()
        changes = self._identity().changes_since(checkpoint, saved)
        if not run_files.has_optimizer_state(checkpoint):
            changes.append("the optimizer starts afresh, since its state was not saved")
        if changes:
            self.warnings.give(
                f"{checkpoint}{changes}", f"The run goes on from {checkpoint}, but {'; '.join(changes)}."
            )
        return checkpoint, run_files.read_position(checkpoint, self.sample_class)

    def training_step(self, model: nn.Module, inputs: Any, num_items_in_batch: Any = None) -> Tensor:
        """Compute one update's gradient, after playing a new rollout if the last one is used up."""
        with self.checkpoint_on_a_stop():
            self.signals.check_all_ranks()
            if self.progress.at_boundary:
                self._roll_out()
        if self.actor.shortcuts is None:
            # The run was resumed in the middle of a rollout.
            with self.acting_model() as whole:
                self.actor.examine(whole)
        update, args, stopwatch = self.progress.next_update(), self.args, Stopwatch()
        ranks = self.accelerator.process_index, self.accelerator.num_processes
        self._sums.clear()
        with stopwatch("update"):
            batches = micro_batches(update, self.actor.packing(args.per_device_train_batch_size), *ranks)
            loss = self.accumulate_gradients(model, batches)
            totals = self.accelerator.reduce(torch.stack([loss, *map(torch.as_tensor, self._sums.values())]), "mean")
            terms, step = dict(zip(self._sums, totals[1:].tolist(), strict=True)), self.state.global_step + 1
            check_loss(float(totals[0]), terms, step)
            # In fp16 an overflow is routine: the step is skipped, and the loss's scale is lowered.
            if self.accelerator.mixed_precision != "fp16":
                check = check_deepspeed_step if self.is_deepspeed_enabled else check_gradients
                check(model, step)
        if self.use_adaptive_entropy:
            terms["entropy_coef"] = self.entropy_weight
            self.control_entropy(terms["entropy"])
        self.record({**terms, **stopwatch.metrics()})
        return loss

    def compute_loss(self, model: nn.Module, inputs: MicroBatch, *_: Any, **__: Any) -> Tensor:
        """A micro-batch's share of the update's loss."""
        with self.accelerator.autocast():
            terms = self.loss_terms(model, inputs)
        for name, term in terms.items():
            if name != "loss":
                self._sums[name] += term.detach() * inputs.weight / (inputs.coverage if name == "entropy" else 1)
        return terms["loss"] * inputs.weight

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
        self._check_held_out(tasks, self._source, self.train_dataset)

        args, stopwatch = self.args, Stopwatch()
        assignments = evaluation_assignments(tasks, args.num_generations_eval or 1, args.seed)
        with stopwatch("evaluation"), nullcontext() if self.is_in_train else closing(self.player):
            episodes = self.player.evaluate(assignments)
        self.last_outcomes = [(int(episode.group), episode.success) for episode in episodes]
        figures = {**episode_metrics(episodes, len(assignments)), "runtime": stopwatch.metrics()["time/evaluation"]}
        metrics = {f"{metric_key_prefix}_{name}": value for name, value in figures.items()}
        self.log_evaluation(metrics)
        if self.is_in_train:
            self._note_progress(self.progress.rollouts, figures, metric_key_prefix)
        self.control = self.callback_handler.on_evaluate(args, self.state, self.control, metrics)
        return metrics

    def predict(self, *_: Any, **__: Any) -> None:
        raise TypeError(f"{type(self).__name__} has no labels to predict. Call `evaluate(tasks)` to play tasks.")

    def _train_from(self, checkpoint: Path | None, position: run_files.Position, **kwargs: Any) -> TrainOutput:
        self.on_saving_ranks(run_files.rewind, Path(self.args.output_dir), position)
        self.progress.restart(position)
        self.progress.plan = plan = RunPlan(self.args, len(self.train_dataset), self.longest_episode)
        self.progress_log = on_first_rank(lambda: ProgressLog(self._describe_run(), checkpoint))
        if checkpoint:
            self.on_saving_ranks(self.progress_log.save, Path(self.args.output_dir))
        else:
            Path(self.args.output_dir, PROGRESS_FILE).unlink(missing_ok=True)
        self.reset_entropy_control()
        self.best_loaded_at = None
        self.warnings.look_at_set_up(self.model, self.args, self.is_deepspeed_enabled, plan.most_steps)
        end = plan.expected_steps(position.rollouts, position.steps + len(position.pending), 1)
        if checkpoint and end <= position.steps:
            logger.warning(
                f"{checkpoint} has had {position.rollouts} rollouts and {position.steps} steps, which is the whole "
                "run, so it is only loaded. Raise `max_rollouts` or `max_steps` to train on."
            )
            plan.most_steps = position.steps
        try:
            with changed(self.args, eval_on_start=self.args.eval_on_start or self.progress.owes_evaluation):
                output = super().train(checkpoint and str(checkpoint), **kwargs)
            with self.checkpoint_on_a_stop():
                self.signals.check_all_ranks()
            self.warnings.conclude(self.progress.rollouts)
            remember_origin(self.model, self._agent_file_content())
            return output
        finally:
            self.is_in_train = False
            self.player.close()

    def _choose_for_model(self, to_try: set[str], has_optimizer: bool) -> None:
        """Choose the unset settings that depend on the model. Those named in `to_try` need a trial of it."""
        args = self.args
        # DeepSpeed has read the rate already if its config names the optimizer.
        has_optimizer |= (
            self.is_deepspeed_enabled and "optimizer" in self.accelerator.deepspeed_plugin.deepspeed_config
        )
        if args.use_cpu and args.left_unset("learning_rate") and not has_optimizer:
            args.choose(trainable_layers=defaults.layers_on_a_cpu(self.model))
        self._apply_settings()
        if not has_optimizer:
            args.choose(learning_rate=defaults.learning_rate(self.model, self.supervised))
        if to_try:
            episodes = self.sample_episodes()
            with self.acting_model() as model:
                self.actor.examine(model)
                warm = bool(self.warm_start)
                args.choose(**on_first_rank(lambda: calibrate(model, self._make_actor, episodes, args, to_try, warm)))
            self._apply_settings()
        if choices := describe_choices(args):
            self.warnings.tell(choices)

    def _make_actor(self, settings: ActingSettings) -> Actor:
        args, tokenizer = self.args, getattr(self.processing_class, "tokenizer", self.processing_class)
        limits = args.per_device_eval_batch_size, args.max_packed_tokens
        stock_scorer = None if args.share_prefixes else self.stock_scores
        actor = Actor(tokenizer, self.eos_token_ids, settings, *self._parts, *limits, stock_scorer)
        actor.shortcuts = getattr(self, "actor", actor).shortcuts
        return actor

    def _apply_settings(self) -> None:
        thaw(self.model)
        if self.args.trainable_layers:
            freeze_all_but_last_layers(self.model, self.args.trainable_layers)
        self.actor = self._make_actor(self.args.acting_settings())
        self.player = Player(self, self.actor, self._pool, self.signals, self.warnings)

    def _note_progress(self, rollouts: int, metrics: Mapping[str, float], evaluation: str | None = None) -> None:
        self.progress_log.add(rollouts, metrics, evaluation)
        self.on_saving_ranks(self.progress_log.append_last, Path(self.args.output_dir))

    def _check_held_out(self, tasks: Dataset, source: Source, train_dataset: Dataset) -> None:
        check_tasks("eval_dataset", tasks, source)
        if not any(tasks is checked for checked in self._checked_tasks):
            self._checked_tasks.append(tasks)
            if shared := count_shared(train_dataset, tasks):
                text = (
                    f"{shared} of {len(tasks)} evaluation tasks are in `train_dataset` too, so they are not held out."
                )
                self.warnings.give(text, text)

    def _roll_out(self) -> None:
        args, plan, number, stopwatch = self.args, self.progress.plan, self.progress.rollouts, Stopwatch()
        with self.next_episodes(stopwatch) as (episodes, metrics):
            lesson = self.learn_from(episodes, stopwatch)
        if self.plays:
            self._note_progress(number + 1, metrics)
        if self.plays and args.save_rollouts:
            path = rollout_path(Path(args.output_dir), number)
            with stopwatch("saving"):
                on_first_rank(lambda: write_episodes(path, number, episodes, lesson.columns, lesson.credit_settings))

        count, seed = plan.updates_for(len(lesson.samples)), derive_seed(args.seed, "rollout", number)
        updates = [
            update
            for iteration in range(args.num_iterations)
            for update in cut_into_updates(lesson.samples, count, derive_seed(seed, "updates", iteration))
        ]
        self.progress.begin_rollout(updates, args, self.state)
        resize_progress_bars(self.callback_handler.callbacks, self.state.max_steps)
        self.record({**metrics, **lesson.metrics, **stopwatch.metrics()})

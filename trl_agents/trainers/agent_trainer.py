"""What the agent trainers share: play a rollout, turn it into samples, and update on them."""

import logging
import shutil
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, closing, contextmanager, nullcontext
from functools import partial
from pathlib import Path
from typing import Any, ClassVar

from datasets import Dataset
from peft import PeftConfig, PeftModel
from torch import Tensor, nn
from transformers import PreTrainedModel, PreTrainedTokenizerBase, TrainerCallback
from transformers.trainer_utils import TrainOutput

from trl_agents._utils.bars import bar
from trl_agents._utils.errors import Interrupted
from trl_agents._utils.exits import advise_on_memory
from trl_agents._utils.files import local_path, write_text
from trl_agents._utils.hashing import derive_seed
from trl_agents._utils.notices import Notices
from trl_agents._utils.ranks import on_first_rank, rank_and_count, sole_writer
from trl_agents._utils.references import name_of
from trl_agents._utils.unset import make_plain
from trl_agents.envs.mix import Factories, Functions, Mix, suite_code
from trl_agents.envs.suite import with_expert
from trl_agents.episodes import Episode
from trl_agents.models.adapters import copy_named_adapter
from trl_agents.models.freezing import freeze_all_but_last_layers, freeze_other_senses, thaw
from trl_agents.models.loading import tokenizer_in
from trl_agents.models.reference import ReferenceModel
from trl_agents.models.runner import ModelRunner
from trl_agents.objectives.base import Objective, Rollout
from trl_agents.objectives.batching import Sample, cut_into_updates, micro_batches
from trl_agents.objectives.hindsight import Hindsight
from trl_agents.objectives.update import Update, check_objectives, prepare_all
from trl_agents.policy.backends.transformers import TransformersBackend
from trl_agents.policy.backends.vllm import VLLMBackend
from trl_agents.policy.modes import make_mode
from trl_agents.policy.parsing import ActionParser
from trl_agents.policy.prompts import PromptBuilder
from trl_agents.policy.protocol import Policy
from trl_agents.policy.settings import (
    AGENT_FILE,
    CONFIG_NAMES,
    CUSTOM_PARTS,
    INCOMPLETE,
    read_agent_file,
    write_agent_file,
)
from trl_agents.policy.tool_formats import explain_plain_tools
from trl_agents.rollout.judges import Judges, RewardFunc
from trl_agents.rollout.loop import Assignment, evaluation_assignments
from trl_agents.rollout.metrics import episode_metrics
from trl_agents.rollout.play import play
from trl_agents.rollout.stopwatch import Stopwatch
from trl_agents.rollout.worker_pool import make_pool
from trl_agents.storage.format import rollout_path, write_episodes
from trl_agents.storage.hub import push_rollouts
from trl_agents.storage.progress import ProgressLog
from trl_agents.trainers import calibration, preflight, vllm_correction
from trl_agents.trainers.agent_config import AgentConfig
from trl_agents.trainers.inherited_options import POLICY_GRADIENT_OPTIONS, refuse_unused_options
from trl_agents.trainers.run import files as run_files
from trl_agents.trainers.run import restarts, warning_signs
from trl_agents.trainers.run.finiteness import check_deepspeed_step, check_gradients, check_loss
from trl_agents.trainers.run.origin import origin_of, remember_origin
from trl_agents.trainers.run.plan import RunPlan
from trl_agents.trainers.run.progress import RolloutProgress, resize_progress_bars
from trl_agents.trainers.run.record import History, RunRecord
from trl_agents.trainers.run.screen import episode_samples
from trl_agents.trainers.run.stopping import StopSignals, pass_on
from trl_agents.trainers.task_sampling import TaskPicker, TaskSampler
from trl_agents.trainers.tasks import HeldOutCheck, check_tasks
from trl_agents.trainers.trl_seam import GRPOSeam, changed, surviving_upload_errors

logger = logging.getLogger(__name__)


class AgentTrainer(GRPOSeam):
    """Trains an agent on a weighted sum of objectives. The named trainers are this with objectives of their own.

    Args:
        model: A model's name or path, or a causal language model.
        args: The settings.
        train_dataset: The tasks. Each row is passed to an environment's `reset` as keywords.
        eval_dataset: Tasks for `evaluate`, or a dict of named sets of them.
        environment_factory: Called with no arguments to make an environment. Or a dict of such factories, from which
            each task's `environment` column picks one.
        tools: In the place of that, plain functions for the model to call. The rewards are those of `reward_funcs`.
        reward_funcs: Each is called with a list of finished episodes, and with the tasks' columns as lists. It
            returns a number or None for each episode, which is weighted by `reward_weights` and added to its return.
        objectives: The parts of the loss. A named trainer adds them to its own.
        task_sampler: Picks each rollout's tasks from the results so far. By default, passes over all tasks.
        processing_class: The tokenizer, if it is not the model's own.
        callbacks: As in `Trainer`.
        optimizers: As in `Trainer`.
        quantization_config: As in `GRPOTrainer`.
        peft_config: Trains an adapter, such as LoRA, in place of the whole model.
        prompt_builder: From a `Situation` to a string or a list of chat messages.
        action_parser: From a reply and the admissible actions to a `ParsedAction`, an action or None.

    Attributes:
        uses_expert: A critic draws on the environment's expert.
    """

    config_class: ClassVar[type[AgentConfig]] = AgentConfig
    # For the model card.
    method_name = "Agent"
    paper: ClassVar[dict[str, str]] = {}
    supervised = False
    # Episodes that are learnt from in the place of played ones, one for each row of `train_dataset`.
    _demonstrations: Sequence[Episode] = ()
    # What those show of settings that were left unset.
    _suggested: Mapping[str, Any] = {}
    # Whether the last `train` came to an orderly end, and the rollouts and steps that the first was to have.
    _has_ended, _first_length = False, tuple[int | None, int]((None, -1))

    def __init__(
        self,
        model: str | PreTrainedModel,
        args: AgentConfig | None = None,
        train_dataset: Dataset | None = None,
        eval_dataset: Dataset | Mapping[str, Dataset] | None = None,
        *,
        environment_factory: Factories | None = None,
        tools: Sequence[Callable] | None = None,
        reward_funcs: RewardFunc | Sequence[RewardFunc] | None = None,
        objectives: Sequence[Objective] = (),
        task_sampler: TaskSampler | None = None,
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
        model, args.output_dir = str(model) if isinstance(model, Path) else model, str(local_path(args.output_dir))
        source = preflight.checked_source(environment_factory, tools, bool(reward_funcs) or self.supervised)
        self.judges = Judges.of(reward_funcs, args.reward_weights, args.success_reward)
        preflight.check_arguments(model, args, peft_config, prompt_builder, action_parser, eval_dataset, task_sampler)
        preflight.check_success_is_known(source, args)
        check_tasks("train_dataset", train_dataset, source)
        self.signals, self.notices, self._task_sampler = StopSignals(), Notices(), task_sampler
        self._check_held_out = HeldOutCheck(train_dataset, source, self.notices)
        for tasks in eval_dataset.values() if isinstance(eval_dataset, Mapping) else [eval_dataset]:
            if tasks is not None:
                self._check_held_out(tasks)

        origin, parts = origin_of(model, args.loading_options), (prompt_builder, action_parser)
        custom_parts = {name: name_of(part) for name, part in zip(CUSTOM_PARTS, parts, strict=True) if part}
        warning_signs.look_at_origin(self.notices, origin, custom_parts)
        to_try = calibration.choose_before_loading(
            args, origin, *parts, len(train_dataset or ()), isinstance(source, Functions), self._suggested
        )
        args.check()
        given = objectives if isinstance(objectives, Sequence) else [objectives]
        self.objectives = [*self.own_objectives(args), *given]
        check_objectives(self.objectives)
        self.uses_expert = any(getattr(objective, "uses_expert", False) for objective in self.objectives)
        source = with_expert(source) if any(objective.wants_expert for objective in self.objectives) else source
        model = preflight.checked_model(model, origin, processing_class, args)
        self._pool_settings = args.environment_workers, args.environment_timeout, args.overlap_environments
        self.pool, self._has_reference = make_pool(source, *self._pool_settings), self._needs_reference()
        if isinstance(model, nn.Module):
            if isinstance(model, PeftModel) and origin.get("warm_start") and peft_config:
                # The warm start's adapter is trained further.
                peft_config = None
            thaw(model)

        super().__init__(
            model,
            args,
            train_dataset,
            progress=RolloutProgress(self._plan(args, train_dataset)),
            reference=self._has_reference,
            eval_dataset=eval_dataset,
            processing_class=processing_class or preflight.processor_stand_in(model, args),
            callbacks=callbacks,
            optimizers=optimizers,
            quantization_config=quantization_config,
            peft_config=peft_config,
        )
        make_plain(*optimizers)
        names, earlier = [one.name for one in self.objectives], (origin.get("warm_start"), origin.get("base_model"))
        self._run = RunRecord(
            self.method_name, self.paper, args, source, self.model, train_dataset, names, custom_parts, *earlier
        )
        self._run.describe_parts(self.objectives, task_sampler, self.judges)
        factories = list(source.factories.values()) if isinstance(source, Mix) else tools or source
        self._run.note_code(environment_factory=None if suite_code(source) else factories, critic=self.critic)
        self._run.note_code(prompt_builder=prompt_builder, action_parser=action_parser, task_sampler=task_sampler)
        self._run.note_code(reward_funcs=reward_funcs, objectives=given)
        self._run.note_code(credit_method=getattr(getattr(args, "credit_method", None), "function", None))
        self._progress_log = ProgressLog({})
        self._runner_settings = args.max_packed_tokens, args.share_prefixes
        self.runner, self._set_once = ModelRunner(*self._runner_settings), restarts.set_once(args)
        tokenizer = tokenizer_in(self.processing_class)
        self._make_mode = partial(
            make_mode, tokenizer, self.eos_token_ids, prompt_builder=prompt_builder, action_parser=action_parser
        )
        self._choose_settings(to_try, has_optimizer=optimizers[0] is not None)
        self.vllm = VLLMBackend(self.vllm_generation, self.signals.check) if args.use_vllm else None
        if args.action_mode == "tool" and not self.mode.chat.tools.stop:
            self.notices.tell(explain_plain_tools(self.mode.chat.template))
        if self.vllm and not self.vllm.caches_prefixes():
            self.notices.give("vLLM runs without prefix caching, so each prompt is computed in full. Turn it on.")

    def own_objectives(self, args: Any) -> list[Objective]:
        """Return the objectives that this class of trainer always has, for its settings `args`."""
        refuse_unused_options(args, POLICY_GRADIENT_OPTIONS, "The loss is that of `objectives` alone.")
        return []

    @property
    def warm_start(self) -> str | None:
        """What the model was taught before reinforcement learning, in words, if it was."""
        return self._run.warm_start

    @property
    def critic(self) -> Any:
        """The critic, or None. Another can be put in its place, as after an error."""
        return next((one.critic for one in self.objectives if isinstance(one, Hindsight)), None)

    @critic.setter
    def critic(self, critic: Any) -> None:
        if self.critic is None:
            raise AttributeError("This trainer was made without a `critic`, so there is none to replace.")
        next(one for one in self.objectives if isinstance(one, Hindsight)).critic = critic
        self._run.note_code(critic=critic)

    def train(self, resume_from_checkpoint: str | Path | bool | None = None, **kwargs: Any) -> TrainOutput:
        """Train, and return `Trainer`'s output. Ctrl-C and SIGTERM bring a checkpoint before their usual effect.

        A second call goes on from where the first stopped. If the run was over, it becomes as much longer again.

        Args:
            resume_from_checkpoint: A checkpoint's folder, or True for the newest in the output folder.
        """
        resume = self.args.resume_from_checkpoint if resume_from_checkpoint is None else resume_from_checkpoint
        self._follow_settings()
        with sole_writer(Path(self.args.output_dir)), self.signals.listening():
            resume, scratch = self._going_on(resume)
            start = self.check_start(resume)
            try:
                output = self._train_from(*start, is_newest=str(resume).lower() == "true", **kwargs)
                if scratch and str(scratch) != self.state.best_model_checkpoint:
                    self.on_saving_ranks(partial(shutil.rmtree, ignore_errors=True), scratch)
                return output
            except Interrupted as stop:
                (number,) = stop.args
            except RuntimeError as error:
                advise_on_memory(error)
                raise
        pass_on(number)

    def check_start(self, resume: str | Path | bool | None = None) -> tuple[Path | None, run_files.Position]:
        """Raise what `train` would raise on starting. Return the checkpoint to `resume`, and how far it had come."""
        args, self._run.tasks = self.args, self.train_dataset
        self._follow_settings()
        made, now = self.mode.settings, args.acting_settings()
        restarts.refuse_changes(
            *({CONFIG_NAMES.get(k, k): repr(v) for k, v in vars(one).items()} for one in (made, now))
        )
        wanted = args.resume_from_checkpoint if resume is None else resume
        checkpoint = on_first_rank(lambda: run_files.starting_checkpoint(Path(args.output_dir), wanted))
        for objective in (one for one in self.objectives if isinstance(one, Hindsight)):
            objective.try_critic()
        if checkpoint is None:
            if run_files.wants_to_resume(wanted):
                self.notices.give(f"{args.output_dir} has no checkpoint, so the run starts from the beginning.")
            return None, run_files.Position()
        saved = read_agent_file(checkpoint / AGENT_FILE)
        self._run.take_up(saved)
        self._apply_settings()
        if changes := self._run.changes_since(checkpoint, saved):
            self.notices.give(f"The run goes on from {checkpoint}, but {'; '.join(changes)}.")
        return checkpoint, run_files.read_position(checkpoint)

    def training_step(self, model: nn.Module, inputs: Any, num_items_in_batch: Any = None) -> Tensor:
        """Compute one update's gradient, after playing a new rollout if the last one is used up."""
        with self.checkpoint_on_a_stop():
            self.signals.check_all_ranks()
            if self.progress.at_boundary:
                self._roll_out()
        if not self.runner.is_examined:
            # The run was resumed in the middle of a rollout, and making a back end examines the model.
            with self.model_backend():
                pass
        stopwatch = Stopwatch()
        with stopwatch("update"):
            loss, figures = self.compute_gradients(model, self.progress.next_update())
        self.record({**figures, **stopwatch.metrics()})
        return loss

    def compute_gradients(self, model: nn.Module, samples: Sequence[Sample]) -> tuple[Tensor, dict[str, float]]:
        """Run one update's forward and backward passes, and return this rank's loss and the figures to log."""
        args, step = self.args, self.state.global_step + 1
        update = Update(samples, self.objectives, self.mode, args.temperature, self._reference())
        batches = micro_batches(samples, self.runner.packing(args.per_device_train_batch_size), *rank_and_count())
        loss = self.accumulate_gradients(model, [partial(update.loss, batch=batch) for batch in batches])
        figures = update.figures()
        check_loss(float(self.accelerator.reduce(loss, "mean")), update.named(figures), step)
        # In fp16 an overflow is routine: the step is skipped, and the loss's scale is lowered.
        if self.accelerator.mixed_precision != "fp16":
            (check_deepspeed_step if self.is_deepspeed_enabled else check_gradients)(model, step)
        pairs = zip(self.objectives, figures, strict=True)
        return loss, update.named([{**own, **objective.after_update(own)} for objective, own in pairs])

    def evaluate(
        self,
        eval_dataset: Dataset | Mapping[str, Dataset] | str | None = None,
        ignore_keys: list[str] | None = None,
        metric_key_prefix: str = "eval",
    ) -> dict[str, float]:
        """Play each task at `eval_temperature`, with the same seeds every time, and return the episodes' metrics.

        Args:
            eval_dataset: The tasks, a dict of sets of them, or the name of one of the trainer's. By default, its own.
            ignore_keys: Unused, and there for `Trainer`.
            metric_key_prefix: Each metric's name begins with it.
        """
        tasks = self.eval_dataset if eval_dataset is None else eval_dataset
        if isinstance(tasks, str):
            tasks = self.eval_dataset[tasks]
        if isinstance(tasks, Mapping):
            results = [self.evaluate(part, ignore_keys, f"{metric_key_prefix}_{name}") for name, part in tasks.items()]
            return {name: value for result in results for name, value in result.items()}
        return self.evaluate_episodes(tasks, metric_key_prefix)[1]

    def evaluate_episodes(self, tasks: Dataset, prefix: str = "eval") -> tuple[list[Episode], dict[str, float]]:
        """`evaluate` on one set of `tasks`. Return the episodes, and the metrics, whose names begin with `prefix`."""
        self._check_held_out(tasks)
        args, stopwatch = self.args, Stopwatch()
        if not self.is_in_train:
            self._follow_settings()
        mode = self.mode if args.acting_settings() == self.mode.settings else self._make_mode(args.acting_settings())
        assignments = evaluation_assignments(tasks, args.num_generations_eval or 1, args.seed)
        with (
            stopwatch("evaluation"),
            nullcontext() if self.is_in_train else closing(self.pool),
            self.vllm.loaded() if self.vllm else self.model_backend() as backend,
        ):
            episodes = self.play(mode.evaluation_policy(backend), assignments, label=prefix)
        figures = {**episode_metrics(episodes, len(assignments)), "runtime": stopwatch.metrics()["time/evaluation"]}
        metrics = {f"{prefix}_{name}": value for name, value in figures.items()}
        self.log_evaluation(metrics)
        if self.is_shown:
            self.screen.show_evaluation(prefix, figures)
        if self.is_in_train:
            self._note_progress(self.progress.rollouts, figures, prefix)
        self.control = self.callback_handler.on_evaluate(args, self.state, self.control, metrics)
        return episodes, metrics

    def predict(self, *_: Any, **__: Any) -> None:
        raise TypeError(f"{type(self).__name__} has no labels to predict. Call `evaluate(tasks)` to play tasks.")

    def play(
        self,
        policy: AbstractContextManager[Policy],
        assignments: Sequence[Assignment],
        stopwatch: Stopwatch | None = None,
        out_of: int | None = None,
        judged: bool = True,
        label: str = "playing",
    ) -> list[Episode]:
        """Play on the trainer's environments, under its settings, and return the episodes that were not dropped."""
        args = self.args
        with bar(label, len(assignments), "episodes", self.is_shown and not args.disable_tqdm) as progress:
            return play(
                policy,
                self.pool,
                assignments,
                args.acting_settings(),
                at_once=args.episodes_at_once,
                max_dropped_rate=args.max_dropped_rate,
                overlap=args.overlap_environments,
                judges=self.judges if judged else None,
                out_of=out_of,
                stopwatch=stopwatch,
                # vLLM's back end looks for a signal between its calls.
                interruptible=nullcontext if args.use_vllm else self.signals.breakable,
                tick=progress.update,
            ).episodes

    @contextmanager
    def model_backend(self) -> Iterator[TransformersBackend]:
        """The present weights as a back end. Under ZeRO-3 they are gathered, so all ranks must enter together."""
        with self.gathered_model() as model:
            yield TransformersBackend(
                model, self.runner, self.args.per_device_eval_batch_size, self.accelerator.autocast
            )

    def save_model(self, output_dir: str | None = None, _internal_call: bool = False) -> None:
        """Save the model or adapter, its tokenizer, its card and its acting settings, in `output_dir` or the run's."""
        args, folder = self.args, local_path(output_dir or self.args.output_dir)
        if self.is_deepspeed_enabled and self.model_wrapped is self.model:
            raise ValueError("Under DeepSpeed, a model can be saved only once `train` has begun.")
        # A checkpoint has more to come, and sees to its own mark.
        marks = not (_internal_call and folder.name == f"checkpoint-{self.state.global_step}")
        if marks and args.should_save:
            run_files.begin_saving(folder, is_trained=bool(self.state.global_step))
        with run_files.naming_write_errors(folder) if marks else nullcontext():
            super().save_model(str(folder), _internal_call=True)
        if args.should_save:
            copy_named_adapter(self.model, folder)
            write_agent_file(folder, self._agent_file())
            self.create_model_card(folder=folder)
            if marks:
                (folder / INCOMPLETE).unlink()
        if args.push_to_hub and not _internal_call:
            with surviving_upload_errors():
                self.push_to_hub("Model save")

    def save_run_state(self, checkpoint: Path) -> None:
        self._progress_log.save(checkpoint)
        self._picker.save(checkpoint, self.progress.rollouts)
        for objective in self.objectives:
            objective.save(checkpoint)

    def create_model_card(
        self,
        model_name: str | None = None,
        dataset_name: str | None = None,
        tags: str | list[str] | None = None,
        *,
        folder: Path | None = None,
    ) -> None:
        """Write README.md, with the latest success that was measured, into `folder` or else the run's.

        `model_name`, `dataset_name` and `tags` are as in TRL.
        """
        if self.is_world_process_zero():
            repository = self.hub_model_id or self.args.hub_model_id or Path(self.args.output_dir).absolute().name
            own = [*self.model_tags, *["trained-with-expert-feedback"] * self.uses_expert]
            tags = [*own, *([tags] if isinstance(tags, str) else tags or ())]
            card = self._run.card(self._history(), repository, model_name, dataset_name, tags)
            write_text(Path(folder or self.args.output_dir, "README.md"), str(card))

    def push_rollouts_to_hub(self, repo_id: str, *, private: bool = True) -> str:
        """Upload the saved rollouts as the dataset `repo_id`, which may be `private`, and return its address."""
        args = self.args
        return on_first_rank(lambda: push_rollouts(args.output_dir, repo_id, private=private, token=args.hub_token))

    def _going_on(self, resume: str | Path | bool | None) -> tuple[str | Path | bool | None, Path | None]:
        """Return what to resume, which for a trained trainer is its own run, and any checkpoint made just for that."""
        args, steps, asked = self.args, self.state.global_step, run_files.wants_to_resume(resume)
        if not steps or (asked and str(resume).lower() != "true"):
            return resume, None
        position, scratch = self.progress.position(steps), None
        if self._has_ended and self.best_loaded_at is None:
            checkpoint, is_new = self.ensure_checkpoint(save_total_limit=None, push_to_hub=False)
            scratch = checkpoint if is_new and args.save_strategy == "no" else None
        elif on_first_rank(
            lambda: not any(map(run_files.is_whole, run_files.checkpoints(Path(args.output_dir)).values()))
        ):
            raise ValueError(
                f"This trainer has had {steps} updates, and left no checkpoint to go on from. Make a new one."
            )
        if not asked and restarts.is_over(plan := self._plan(args, self.train_dataset), position):
            self.notices.give(restarts.lengthen(args, self._first_length, position, plan.rollouts))
        return True, scratch

    def _train_from(
        self, checkpoint: Path | None, position: run_files.Position, is_newest: bool, **kwargs: Any
    ) -> TrainOutput:
        args, folder, self._has_ended = self.args, Path(self.args.output_dir), False
        self.progress.plan = plan = self._plan(args, self.train_dataset)
        self._first_length = self._first_length if self.state.global_step else (plan.rollouts, args.max_steps)
        end = (is_newest and on_first_rank(lambda: restarts.finished_at(folder))) or position
        only_loads = checkpoint is not None and (restarts.is_over(plan, end) or restarts.is_over(plan, position))
        for objective in self.objectives:
            objective.start(self.model, checkpoint)
        self.progress.restart(position)
        self._picker = TaskPicker(args, self.train_dataset, plan, self._task_sampler)
        self._progress_log = on_first_rank(lambda: ProgressLog(self._run.description(), checkpoint))
        if checkpoint:
            self._picker.load(checkpoint)
        if not only_loads or end.steps <= position.steps:
            self.on_saving_ranks(restarts.unmark_finished, folder)
            self.on_saving_ranks(run_files.rewind, folder, position)
            self.on_saving_ranks(self._progress_log.save if checkpoint else self._progress_log.remove, folder)
        warning_signs.look_at_set_up(self.notices, self.model, args, self.is_deepspeed_enabled, plan.most_steps)
        if only_loads:
            logger.warning(
                f"The run has had {end.rollouts} rollouts and {end.steps} steps, which is the whole run, so "
                f"{checkpoint} is only loaded. Raise `max_rollouts` or `max_steps` to train on."
            )
            plan.most_steps = position.steps
        try:
            output = self.train_from(checkpoint, **kwargs)
            with self.checkpoint_on_a_stop():
                self.signals.check_all_ranks()
            if self.state.best_model_checkpoint and not only_loads:
                self.on_saving_ranks(restarts.mark_finished, folder, self.progress.position(self.state.global_step))
            self.notices.conclude(self.progress.rollouts)
            remember_origin(self.model, self._agent_file())
            self._has_ended = True
            return output
        finally:
            self.is_in_train = False
            self.screen.close()
            self.pool.close()

    def _follow_settings(self) -> None:
        """Settings can be changed on `args` between calls. Each then takes effect, or is refused."""
        args = self.args
        args.check()
        args.output_dir = str(local_path(args.output_dir))
        restarts.refuse_changes(self._set_once, restarts.set_once(args))
        if self._needs_reference() and not self._has_reference:
            name = "beta" if args.beta else "teacher"
            raise ValueError(f"`{name}` needs a copy of the starting model, which this trainer lacks. Make a new one.")
        if self._runner_settings != (wanted := (args.max_packed_tokens, args.share_prefixes)):
            self.runner, self._runner_settings = ModelRunner(*wanted), wanted
        if self._pool_settings != (
            workers := (args.environment_workers, args.environment_timeout, args.overlap_environments)
        ):
            self.pool.close()
            self.pool, self._pool_settings = make_pool(self._run.source, *workers), workers

    def _needs_reference(self) -> bool:
        return any(objective.needs_kl or objective.needs_reference for objective in self.objectives)

    def _roll_out(self) -> None:
        args, plan, number, stopwatch = self.args, self.progress.plan, self.progress.rollouts, Stopwatch()
        with self._next_episodes(number, stopwatch) as (episodes, metrics, backend):
            if self.is_shown and not (number or self._demonstrations):
                self.screen.show_first_step(episodes[0])
            if not self.supervised:
                needs_rewards = any(one.needs_rewards for one in self.objectives) and not self.uses_expert
                warning_signs.look_at_rollout(self.notices, episodes, metrics, args, self.model, needs_rewards)
            tools = self.mode, backend, self._reference(), self.notices, stopwatch, self.signals.breakable
            data = prepare_all(self.objectives, Rollout(episodes, number, args, *tools))
        if not self._demonstrations:
            self._note_progress(number + 1, metrics)
        if args.save_rollouts and not self._demonstrations:
            path = rollout_path(Path(args.output_dir), number)
            with stopwatch("saving"):
                on_first_rank(lambda: write_episodes(path, number, episodes, data.columns, data.credit_settings))

        count = plan.updates_of(data.samples, sum(len(episode.steps) for episode in episodes))
        seed = derive_seed(args.seed, "rollout", number)
        updates = [
            update
            for iteration in range(args.num_iterations)
            for update in cut_into_updates(data.samples, count, derive_seed(seed, "updates", iteration))
        ]
        self.progress.begin_rollout(updates, args, self.state)
        resize_progress_bars(self.callback_handler.callbacks, self.state.max_steps)
        self.record({**metrics, **data.metrics, **stopwatch.metrics()})
        self.screen.begin_updates(len(updates), self.is_shown and not args.disable_tqdm)
        if args.log_completions:
            self.record_episodes(episode_samples(episodes, data.columns.get("advantage")))

    @contextmanager
    def _next_episodes(
        self, number: int, stopwatch: Stopwatch
    ) -> Iterator[tuple[Sequence[Episode], Mapping[str, float], TransformersBackend]]:
        """The episodes of all ranks and their metrics. The weights stay gathered for whatever is made of them."""

        def roll_out(backend: object) -> tuple[list[Episode], dict[str, float]]:
            def play_all(assignments: Sequence[Assignment]) -> list[Episode]:
                args = self.args
                policy, total = (
                    self.mode.policy(backend, args.temperature),
                    args.tasks_per_rollout * args.num_generations,
                )
                return self.play(policy, assignments, stopwatch, total, label=f"rollout {number + 1}")

            return self._picker.roll_out(number, play_all)

        if self._demonstrations:
            with self.model_backend() as backend:
                yield [self._demonstrations[row] for row in self.progress.plan.task_rows(number)], {}, backend
        elif self.vllm:
            # Loading vLLM gathers and releases the weights by itself, so it has to come first.
            with self.vllm.loaded():
                episodes, metrics = roll_out(self.vllm)
            with self.model_backend() as backend:
                with stopwatch("rescoring"):
                    episodes, drift = vllm_correction.correct_for_drift(
                        episodes, backend, self.args, self.notices, exact=self.critic is not None
                    )
                yield episodes, metrics | drift, backend
        else:
            with self.model_backend() as backend:
                yield *roll_out(backend), backend

    def _choose_settings(self, to_try: set[str], has_optimizer: bool) -> None:
        """Choose the unset settings that depend on the model. Those named in `to_try` need a trial of it."""
        args = self.args
        # DeepSpeed has read the rate already if its config names the optimizer.
        deepspeed = self.accelerator.deepspeed_plugin.deepspeed_config if self.is_deepspeed_enabled else {}
        if not (has_optimizer or "optimizer" in deepspeed):
            calibration.choose_what_is_trained(args, self.model, self.supervised)
        if to_try:
            policy, assignments, steps = calibration.trial_play(self.train_dataset, args)
            with closing(self.pool), changed(args, max_episode_steps=steps):
                episodes = self._demonstrations[:64] or self.play(nullcontext(policy), assignments, judged=False)
            with self.model_backend() as backend:
                trial = partial(calibration.calibrate, backend, self._make_mode, episodes, args, to_try)
                args.choose(**on_first_rank(lambda: trial(warm=self.supervised or bool(self.warm_start))))
        self._apply_settings()
        if choices := calibration.describe_choices(args):
            self.notices.tell(choices)

    def _apply_settings(self) -> None:
        thaw(self.model)
        freeze_other_senses(self.model)
        if self.args.trainable_layers:
            freeze_all_but_last_layers(self.model, self.args.trainable_layers)
        self.mode = self._make_mode(self.args.acting_settings())

    def _plan(self, args: AgentConfig, tasks: Any) -> RunPlan:
        return RunPlan(args, len(tasks), max((len(episode.steps) for episode in self._demonstrations), default=0))

    def _reference(self) -> ReferenceModel:
        return ReferenceModel(self.ref_model, self.model, self.runner, self.accelerator.autocast)

    def _history(self) -> History:
        return History.of(self.state, self.progress.rollouts, self.best_loaded_at)

    def _agent_file(self) -> dict[str, Any]:
        return self._run.agent_file(self.mode, self._history(), self.accelerator.native_amp)

    def _note_progress(self, rollouts: int, metrics: Mapping[str, float], evaluation: str | None = None) -> None:
        self._progress_log.add(rollouts, metrics, evaluation)
        self.on_saving_ranks(self._progress_log.append_last, Path(self.args.output_dir))

"""The base trainer: it plays a rollout, turns it into samples, and updates the model on them."""

from collections.abc import Callable, Mapping, Sequence
from contextlib import closing, nullcontext
from functools import partial
from pathlib import Path
from typing import Any, ClassVar

from datasets import Dataset, IterableDataset
from peft import PeftConfig
from torch import Tensor, nn
from transformers import PreTrainedModel, PreTrainedTokenizerBase, ProcessorMixin, TrainerCallback
from transformers.trainer_utils import TrainOutput

from trl_agents._utils.collector import reduced_gc
from trl_agents._utils.notices import Notices
from trl_agents._utils.ranks import lock_folder, rank_and_count
from trl_agents.envs.mix import Factories
from trl_agents.episodes import Episode
from trl_agents.models.reference import ReferenceModel
from trl_agents.objectives.base import Objective, Rollout
from trl_agents.objectives.batching import Sample, micro_batches
from trl_agents.objectives.hindsight import hindsight_among
from trl_agents.objectives.update import Update, prepare_all
from trl_agents.policy.parsing import ActionParser
from trl_agents.policy.prompts import PromptBuilder
from trl_agents.rollout.judges import RewardFunc
from trl_agents.rollout.same_actions import same_actions_warning
from trl_agents.rollout.stopwatch import Stopwatch
from trl_agents.storage.progress import NOT_HELD_OUT
from trl_agents.trainers.agent_config import AgentConfig
from trl_agents.trainers.assembly import TrainerBuilder, apply_choices
from trl_agents.trainers.inherited_options import POLICY_GRADIENT_OPTIONS, refuse_unused_options
from trl_agents.trainers.live_settings import LiveSettings
from trl_agents.trainers.parts import Parts, checked_environments
from trl_agents.trainers.resolution import choose_from_replies
from trl_agents.trainers.run import warning_signs
from trl_agents.trainers.run.record import Method
from trl_agents.trainers.run.run import Start
from trl_agents.trainers.run.screen import episode_samples
from trl_agents.trainers.run.stopping import StopSignals
from trl_agents.trainers.sources import EpisodeSource, PlayedEpisodes
from trl_agents.trainers.task_sampling import TaskSampler
from trl_agents.trainers.tasks import evaluation_sets
from trl_agents.trainers.trl_seam import TRLSeam


class AgentTrainer(TRLSeam):
    """Trains an agent on a weighted sum of objectives. The other trainers subclass it and add their objectives.

    Args:
        model: A model's name or path, or a causal language model.
        args: The settings. They are never modified: `trainer.args` is a copy in which unset settings have values.
        train_dataset: The tasks. Each row is passed to an environment's `reset` as keyword arguments. If omitted,
            a suite's own tasks are used, and any other environment gets rows with only a `seed`.
        eval_dataset: Tasks for `evaluate`, or a dict of named sets of them.
        environment_factory: A callable that takes no arguments and returns an environment, a `Harness` around an
            existing agent, or a dict of those, from which each task's `environment` column picks one.
        tools: Plain functions for the model to call, alone or beside the methods of a tool class. With neither these
            nor an environment, an episode is one reply to the task's `prompt`.
        reward_funcs: Functions or reward models, as in `GRPOTrainer`. A function receives the arguments that it
            names, such as `completions`, `environments`, `episodes` or a column of the tasks. It returns a number or
            None for each episode, which is weighted by `reward_weights` and added to the episode's return. A TRL-style
            function is called on its own process's episodes. A function whose first parameter is `episodes` gets
            whole groups. A reward model's reward is its first logit.
        reward_processing_classes: For each of `reward_funcs`, None or the tokenizer of a reward model.
        objectives: The terms of the loss. A subclass such as `ShadowTrainer` adds them to its own.
        task_sampler: Picks each rollout's tasks from the results so far. By default, tasks are taken in epochs.
        processing_class: The tokenizer or the processor, if it is not the model's own.
        callbacks: As in `Trainer`.
        optimizers: As in `Trainer`.
        quantization_config: As in `GRPOTrainer`.
        peft_config: Trains an adapter, such as LoRA, in place of the whole model.
        prompt_builder: A function from a `Situation` to a string or a list of chat messages.
        action_parser: A function from a reply and the admissible actions to a `ParsedAction`, an action or None.
        state_key: A function from an observation to the text by which credit assignment compares states. It is used
            when the environment gives no state key.

    Attributes:
        uses_expert: Whether a critic uses the environment's expert.
    """

    config_class: ClassVar[type[AgentConfig]] = AgentConfig
    method: ClassVar[Method] = Method("Agent")
    supervised = False

    def __init__(
        self,
        model: str | PreTrainedModel,
        args: AgentConfig | None = None,
        train_dataset: Dataset | IterableDataset | None = None,
        eval_dataset: Dataset | Mapping[str, Dataset] | None = None,
        *,
        environment_factory: Factories | None = None,
        tools: Sequence[Callable] | None = None,
        reward_funcs: RewardFunc | Sequence[RewardFunc] | None = None,
        reward_processing_classes: Any = None,
        objectives: Sequence[Objective] = (),
        task_sampler: TaskSampler | None = None,
        processing_class: PreTrainedTokenizerBase | ProcessorMixin | None = None,
        callbacks: list[TrainerCallback] | None = None,
        optimizers: tuple[Any, Any] = (None, None),
        quantization_config: Any = None,
        peft_config: PeftConfig | None = None,
        prompt_builder: PromptBuilder | None = None,
        action_parser: ActionParser | None = None,
        state_key: Callable[[str], str] | None = None,
    ) -> None:
        config = self.config_class(f"outputs/{self.method.name.lower()}") if args is None else args
        if not isinstance(config, self.config_class):
            raise TypeError(
                f"`args` is a {type(config).__name__}. Pass a {self.config_class.__name__}, and any `reward_funcs` by "
                "keyword."
            )
        parts = Parts(
            environments=checked_environments(environment_factory, tools, bool(reward_funcs) or self.supervised),
            tools=tools,
            reward_funcs=reward_funcs,
            reward_processing_classes=reward_processing_classes,
            objectives=objectives if isinstance(objectives, Sequence) else [objectives],
            task_sampler=task_sampler,
            prompt_builder=prompt_builder,
            action_parser=action_parser,
            state_key=state_key,
        )
        self.notices = Notices()
        self.signals = StopSignals()
        self.source = self.episode_source(task_sampler)
        builder = TrainerBuilder(
            model, config, train_dataset, eval_dataset, parts, self.source, peft_config, self.notices
        )
        self.objectives = [*self.own_objectives(builder.args), *parts.objectives]
        super().__init__(
            **builder.model_arguments(self.objectives, processing_class),
            train_dataset=builder.train_dataset,
            eval_dataset=builder.eval_dataset,
            callbacks=callbacks,
            optimizers=optimizers,
            quantization_config=quantization_config,
        )
        self.reward_funcs = list(builder.reward_functions)
        self.reward_processing_classes = [getattr(one, "tokenizer", None) for one in self.reward_funcs]
        self.uses_expert = any(getattr(objective, "uses_expert", False) for objective in self.objectives)
        self.player = builder.make_player(self, self.signals)
        builder.choose_for_the_model(self, self.player, self.supervised)
        self.run = builder.make_run(self, self.method)
        self.run.record.record_callable("critic", self.critic)
        self._settings = LiveSettings(self.args, self.objectives, self.player)

    def episode_source(self, task_sampler: TaskSampler | None) -> EpisodeSource:
        """Return the source of this trainer's episodes."""
        return PlayedEpisodes(task_sampler, self.notices)

    def own_objectives(self, args: Any) -> list[Objective]:
        """Return the objectives that this trainer class always uses, built from the settings `args`."""
        refuse_unused_options(args, POLICY_GRADIENT_OPTIONS, "The loss is that of `objectives` alone.")
        return []

    def revise_choices(self, episodes: Sequence[Episode]) -> None:
        """Update unset settings that depend on the episodes. This is called after each rollout is played."""

    @property
    def warm_start(self) -> str | None:
        """A description of the supervised training that preceded reinforcement learning, or None."""
        return self.run.record.warm_start

    @property
    def critic(self) -> Any:
        """The critic, or None. It can be replaced, for example after an error."""
        return getattr(hindsight_among(self.objectives), "critic", None)

    @critic.setter
    def critic(self, critic: Any) -> None:
        hindsight = hindsight_among(self.objectives)
        if hindsight is None:
            raise AttributeError("This trainer was made without a `critic`, so there is none to replace.")
        hindsight.critic = critic
        self.run.record.record_callable("critic", critic)

    def train(self, resume_from_checkpoint: str | Path | bool | None = None, **kwargs: Any) -> TrainOutput:
        """Train the agent and return `Trainer`'s output. Ctrl-C and SIGTERM save a checkpoint before they stop it.

        A second call continues where the first stopped. A finished run is extended by its original length.

        Args:
            resume_from_checkpoint: A checkpoint's folder, or True for the newest in the output folder.
        """
        asked = self.args.resume_from_checkpoint if resume_from_checkpoint is None else resume_from_checkpoint
        self._settings.sync_from_args()
        with (
            self.signals.handled(),
            lock_folder(self.run.folder),
            self.continuing(asked) as resume,
            closing(self.player),
            reduced_gc(),
        ):
            start = self.check_start(resume or False)
            self.run.begin(start, self.model, self.eval_dataset)
            output = self.train_from(start.checkpoint, **kwargs)
            with self.checkpoint_on_a_stop():
                self.signals.check_all_ranks()
            self.run.end(self.state, self.model, self.agent_file())
        return output

    def check_start(self, resume: str | Path | bool | None = None) -> Start:
        """Run the checks that `train` starts with. Return the checkpoint to resume from and its position."""
        self._settings.sync_from_args()
        self.player.refuse_changed_prompts()
        self.run.record.tasks = self.train_dataset
        start = self.run.find_start(self.args.resume_from_checkpoint if resume is None else resume)
        if start.checkpoint:
            apply_choices(self.args, self.model, self.player)
        hindsight = hindsight_among(self.objectives)
        if hindsight:
            hindsight.try_critic()
        return start

    def training_step(self, model: nn.Module, inputs: Any, num_items_in_batch: Any = None) -> Tensor:
        """Compute one update's gradient, after taking a new rollout if the last one is used up."""
        with self.checkpoint_on_a_stop():
            self.signals.check_all_ranks()
            if self.progress.at_boundary:
                self._take_rollout(self.progress.rollouts)
        self.player.examine_model()
        stopwatch = Stopwatch()
        with stopwatch("update"):
            loss, figures = self.compute_gradients(model, self.progress.next_update())
        self.record({**figures, **stopwatch.metrics()})
        return loss

    def _take_rollout(self, number: int) -> None:
        stopwatch = Stopwatch()
        with self.source.next(number, self.player, stopwatch) as batch:
            if batch.metrics and number == 0 and self.should_print():
                self.screen.show_first_step(batch.episodes[0])
            if not self.supervised:
                needs_rewards = any(one.needs_rewards for one in self.objectives) and not self.uses_expert
                warning_signs.warn_about_rollout(self.notices, batch, self.args, needs_rewards)
            if batch.metrics and number == 0 and self.player.has_harness:
                choose_from_replies(self.args, batch.episodes)
            self.revise_choices(batch.episodes)
            rollout = Rollout(
                batch.episodes,
                number,
                self.args,
                mode=self.player.mode,
                backend=batch.backend,
                reference=self._reference(),
                notices=self.notices,
                stopwatch=stopwatch,
                interruptible=self.signals.breakable,
            )
            data = prepare_all(self.objectives, rollout)
        self.run.add_rollout(number, batch, data, stopwatch)
        self.queue_updates(self.progress.plan.split(data.samples, len(rollout.steps), number))
        logged, extras = self.player.take_reward_log(batch.episodes)
        self.record({**logged, **batch.metrics, **data.metrics, **stopwatch.metrics()})
        if self.args.log_completions:
            self.record_episodes(episode_samples(batch.episodes, data.columns.get("advantage")), extras)

    def compute_gradients(self, model: nn.Module, samples: Sequence[Sample]) -> tuple[Tensor, dict[str, float]]:
        """Run one update's forward and backward passes, and return this rank's loss and the metrics to log."""
        update = Update(samples, self.objectives, self.player.mode, self.args.temperature, self._reference())
        packing = self.player.runner.packing(self.args.per_device_train_batch_size)
        batches = micro_batches(samples, packing, *rank_and_count())
        loss = self.accumulate_gradients(model, [partial(update.loss, batch=batch) for batch in batches])
        figures = update.figures()
        self.check_update(model, loss, update.named(figures))
        for objective, own in zip(self.objectives, figures, strict=True):
            own.update(objective.after_update(dict(own)))
        return loss, update.named(figures)

    def evaluate(
        self,
        eval_dataset: Dataset | Mapping[str, Dataset] | str | None = None,
        ignore_keys: list[str] | None = None,
        metric_key_prefix: str = "eval",
    ) -> dict[str, float]:
        """Play each task at `eval_temperature`, with the same seeds every time, and return the episodes' metrics.

        Args:
            eval_dataset: A dataset of tasks, a dict of datasets, or a key of the trainer's `eval_dataset`. Defaults to
                the trainer's `eval_dataset`.
            ignore_keys: Unused. It is accepted for compatibility with `Trainer`.
            metric_key_prefix: The prefix of each metric's name.
        """
        metrics: dict[str, float] = {}
        for prefix, tasks, name in evaluation_sets(self.eval_dataset, eval_dataset, metric_key_prefix):
            metrics |= self.evaluate_episodes(tasks, prefix, name)[1]
        return metrics

    def evaluate_episodes(
        self, tasks: Dataset, prefix: str = "eval", name: str | None = None
    ) -> tuple[list[Episode], dict[str, float]]:
        """Evaluate on one set of `tasks`. Return the episodes and the metrics, whose names begin with `prefix`.

        If `name` is given, the metrics are also written to progress.jsonl under that name.
        """
        if not self.is_in_train:
            self._settings.sync_from_args()
        is_held_out = self.player.check_held_out(tasks)
        with nullcontext() if self.is_in_train else closing(self.player):
            episodes, figures = self.player.evaluate(tasks, prefix)
        warning = same_actions_warning(episodes)
        # An untrained model is expected to guess.
        if warning and self.state.global_step:
            kind = "same actions" if self.is_in_train else f"same actions {self.state.global_step}"
            self.notices.give(kind, warning)
        if name:
            self.run.add_evaluation(figures, name if is_held_out else name + NOT_HELD_OUT)
        return episodes, self.log_evaluation(figures, prefix)

    def _reference(self) -> ReferenceModel:
        return ReferenceModel(self.ref_model, self.model, self.player.runner, self.accelerator.autocast)

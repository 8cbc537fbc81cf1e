"""Builds a trainer: validates and resolves its arguments before the model is loaded, and chooses the rest after."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

from datasets import Dataset
from peft import PeftModel

from trl_agents._utils.images import is_only_text
from trl_agents._utils.notices import Notices
from trl_agents._utils.ranks import leave_gloo_at_exit, on_first_rank
from trl_agents.envs.mix import Functions, equipped, has_harness, has_only_prompts
from trl_agents.envs.suite import with_expert
from trl_agents.models.freezing import freeze_all_but_last_layers, freeze_non_text_towers, thaw, tower_parameters
from trl_agents.models.vision import attach_processor, vision_of
from trl_agents.objectives.base import Objective
from trl_agents.objectives.hindsight import hindsight_among
from trl_agents.objectives.update import check_objectives
from trl_agents.policy.modes import make_mode
from trl_agents.policy.origin import Origin
from trl_agents.policy.tool_formats import explain_plain_tools
from trl_agents.rollout.judges import Judges, in_trls_style, reward_functions
from trl_agents.trainers import preflight, resolution
from trl_agents.trainers.agent_config import AgentConfig
from trl_agents.trainers.calibration import calibrate
from trl_agents.trainers.inherited_options import describe_ignored, drop_harmless_options
from trl_agents.trainers.live_settings import needs_reference
from trl_agents.trainers.parts import Parts
from trl_agents.trainers.player import Player
from trl_agents.trainers.run import warning_signs
from trl_agents.trainers.run.record import Method, RunRecord
from trl_agents.trainers.run.run import Run
from trl_agents.trainers.run.starting_weights import StartingWeights
from trl_agents.trainers.run.stopping import StopSignals
from trl_agents.trainers.sources import EpisodeSource, PlayedEpisodes
from trl_agents.trainers.tasks import HeldOutCheck, check_tasks, evaluation_tasks, training_tasks
from trl_agents.trainers.trl_seam import TRLSeam


class TrainerBuilder:
    """Builds a trainer in stages. Its methods must be called in the order in which they are defined.

    The constructor runs every check that needs no weights, since those take minutes to load.

    Attributes:
        args: The trainer's copy of the config.
        train_dataset, eval_dataset: The tasks, each set as a `Dataset`.
        reward_functions: `reward_funcs` as a list, with a function for each reward model.
    """

    def __init__(
        self,
        model: Any,
        config: AgentConfig,
        train_dataset: Any,
        eval_dataset: Dataset | Mapping[str, Dataset] | None,
        parts: Parts,
        source: EpisodeSource,
        peft_config: Any,
        notices: Notices,
    ) -> None:
        self._model = str(model) if isinstance(model, Path) else model
        self._parts = parts
        self._source = source
        self._peft_config = peft_config
        self._notices = notices
        self.args = config.copy_for_a_trainer()
        self.args.check()
        self._ignored = drop_harmless_options(self.args)
        preflight.check_arguments(self._model, self.args, parts, peft_config)
        resolution.choose_best_metric(self.args)
        preflight.check_evaluation(self.args, parts, eval_dataset)
        train_dataset = training_tasks(train_dataset, parts.environments, self.args)
        eval_dataset = evaluation_tasks(eval_dataset)
        self.train_dataset = train_dataset
        self.eval_dataset = eval_dataset
        # With demonstrations, the rows of `train_dataset` are only placeholders for them.
        played = [train_dataset] if isinstance(source, PlayedEpisodes) else []
        for tasks in played:
            check_tasks("train_dataset", tasks, parts.environments)
        held_out = [] if eval_dataset is None else [eval_dataset]
        if isinstance(eval_dataset, Mapping):
            held_out = list(eval_dataset.values())
        for tasks in held_out:
            check_tasks("eval_dataset", tasks, parts.environments)
        self.reward_functions = reward_functions(
            parts.reward_funcs,
            parts.reward_processing_classes,
            self.args.loading_options,
            self.args.chat_template_kwargs,
        )
        self._judges = Judges.of(self.reward_functions, self.args.reward_weights, self.args.success_reward)
        self._in_trls_style = in_trls_style(self.reward_functions, train_dataset.column_names)
        if self._judges:
            for tasks in (*played, *held_out):
                self._judges.check_columns(tasks.column_names)

        self._origin = Origin.of(self._model, self.args.loading_options)
        warning_signs.warn_about_origin(notices, self._origin.agent_file, parts.for_the_agent)
        self._evidence = resolution.Evidence(
            task_count=len(train_dataset),
            origin=self._origin.agent_file,
            prompt_builder=parts.prompt_builder,
            action_parser=parts.action_parser,
            has_functions=isinstance(parts.environments, Functions),
            has_only_prompts=has_only_prompts(parts.environments),
            has_text_prompts=has_only_prompts(parts.environments) and is_only_text(train_dataset[0]),
            has_harness=has_harness(parts.environments),
            judged_in_trls_style=self._in_trls_style,
            suggested=source.suggested,
        )
        resolution.resolve(self.args, self._evidence)

        learnt_elsewhere = source.task_keys | self._origin.trained_tasks
        self._check_held_out = HeldOutCheck(train_dataset, learnt_elsewhere, parts.environments, notices)
        for tasks in held_out:
            self._check_held_out(tasks)

    def model_arguments(self, objectives: Sequence[Objective], processing_class: Any) -> dict[str, Any]:
        """Return the arguments with which the seam loads the model."""
        check_objectives(objectives)
        self._objectives = objectives
        origin = self._origin.agent_file
        own = processing_class or preflight.own_processing_class(self._model, origin, self.args)
        model = preflight.checked_model(self._model, origin, own, self.args)
        self._is_loaded_by_name = isinstance(model, str)
        if not self._is_loaded_by_name:
            thaw(model)
        # A warm start's adapter is trained further.
        keeps_its_adapter = isinstance(model, PeftModel) and self._origin.agent_file.get("warm_start")
        return {
            "model": model,
            "args": self.args,
            "processing_class": own,
            "peft_config": None if keeps_its_adapter else self._peft_config,
            "needs_reference": needs_reference(objectives),
        }

    def make_player(self, seam: TRLSeam, signals: StopSignals) -> Player:
        parts = self._parts
        wants_expert = any(objective.wants_expert for objective in self._objectives)
        attach_processor(seam.model, seam.processing_class, seam.ref_model)
        environments = with_expert(parts.environments) if wants_expert else parts.environments
        return Player(
            self.args,
            equipped(environments, parts.further_tools, bool(self.reward_functions), self._in_trls_style),
            replace(self._judges, trainer_state=lambda: seam.state) if self._judges else None,
            signals,
            state_key=parts.state_key,
            check_held_out=self._check_held_out,
            make_mode=partial(
                make_mode,
                seam.processing_class,
                seam.eos_token_ids,
                prompt_builder=parts.prompt_builder,
                action_parser=parts.action_parser,
            ),
            gathered_model=seam.gathered_model,
            autocast=seam.accelerator.autocast,
            vllm_generation=seam.vllm_generation if self.args.use_vllm else None,
            has_only_prompts=self._evidence.has_only_prompts,
            # Hindsight compares the old log-probs with a teacher's, so vLLM's are not accurate enough.
            rescores_all=hindsight_among(self._objectives) is not None,
            shows_bars=seam.shows_bars,
        )

    def choose_for_the_model(self, seam: TRLSeam, player: Player, supervised: bool) -> None:
        """Choose the unset settings that depend on the model, and tell the user their values."""
        args = self.args
        if seam.optimizer is None:
            resolution.choose_what_is_trained(args, seam.model, supervised)
            seam.pass_learning_rate_to_deepspeed()
        else:
            group = seam.optimizer.param_groups[0]
            args.fill_unset(learning_rate=float(group.get("initial_lr", group["lr"])))
        names = resolution.settings_to_try(args, self._evidence)
        if names:
            episodes = self._source.trial_episodes(player, seam.train_dataset, args)
            is_warm = supervised or bool(self._origin.agent_file.get("warm_start"))
            with player.model_backend() as backend:
                chosen = on_first_rank(lambda: calibrate(backend, player.make_mode, episodes, args, names, is_warm))
            args.fill_unset(**chosen)
        if self._evidence.has_harness:
            resolution.fit_prompts_to_the_context(args, seam.model)
        if self._in_trls_style and args.action_mode == "tool":
            args.fill_unset(retry_malformed=False)
        apply_choices(args, seam.model, player)

        choices = resolution.describe_choices(args)
        if choices:
            self._notices.tell(choices)
        if self._ignored:
            self._notices.tell(describe_ignored(self._ignored, args))
        if player.calls_tools and not player.mode.chat.tools.stop:
            self._notices.tell(explain_plain_tools(player.mode.chat.template))
        if player.vllm and not player.vllm.caches_prefixes():
            self._notices.give("vLLM runs without prefix caching, so each prompt is computed in full. Turn it on.")

    def make_run(self, seam: TRLSeam, method: Method) -> Run:
        leave_gloo_at_exit()
        weights = StartingWeights.of(
            seam.model, self.args.loading_options, self._is_loaded_by_name, seam.gathered_model
        )
        record = RunRecord(
            method,
            self.args,
            seam.model,
            seam.train_dataset,
            parts=self._parts,
            objectives=self._objectives,
            judges=self._judges,
            origin=self._origin,
            weights=weights,
        )
        return Run(
            self.args,
            record,
            seam.progress,
            source=self._source,
            objectives=self._objectives,
            origin=self._origin,
            notices=self._notices,
        )


def apply_choices(args: AgentConfig, model: Any, player: Player) -> None:
    """Apply the chosen settings to the trainable layers and to the prompts."""
    thaw(model)
    vision = vision_of(model)
    if not args.train_vision_tower:
        freeze_non_text_towers(model)
    elif not (vision and any(parameter.requires_grad for parameter in tower_parameters(model))):
        raise ValueError(
            "`train_vision_tower` is set, but no weight of a vision tower can be trained. It needs a vision-language "
            "model with its processor, and with LoRA, `target_modules` in the tower."
        )
    if vision:
        vision.is_trained = args.train_vision_tower
        vision.follow_weights(model)
    if args.trainable_layers:
        freeze_all_but_last_layers(model, args.trainable_layers)
    player.mode = player.make_mode(args.acting_settings())

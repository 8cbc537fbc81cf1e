"""The settings that all agent trainers share."""

import math
from dataclasses import dataclass, fields
from typing import Any

from trl_agents._utils.checks import check_choice, check_count, check_range
from trl_agents.policy.settings import CONFIG_NAMES, ActingSettings, check_vllm_mode
from trl_agents.rollout.metrics import METRIC_NAMES
from trl_agents.trainers.base_config import BaseConfig
from trl_agents.trainers.inherited_options import refuse_unsupported_options
from trl_agents.trainers.options import (
    BUILDS_A_PART,
    DEFINES_THE_RUN,
    INCIDENTAL,
    SET_UP,
    UNRECORDED,
    Unset,
    chosen_option,
    option,
    telling_option,
)


@dataclass
class AgentConfig(BaseConfig):
    """Settings of `AgentTrainer`: a `GRPOConfig` for multi-step episodes.

    Each inherited option is supported, ignored with a notice, or rejected with an error. None means unset: the trainer
    fills in such a setting in its own copy, `trainer.args`, and never changes this config.
    """

    tasks_per_rollout: int = option(
        16,
        "Number of tasks in one rollout, across all ranks. Each is played `num_generations` times.",
        DEFINES_THE_RUN,
    )
    updates_per_rollout: int | None = option(
        None,
        "Number of optimizer steps in one pass over a rollout. If unset, 4, unless `samples_per_update` is set. Set "
        "only one of the two.",
    )
    samples_per_update: int | None = option(
        None,
        "Maximum number of samples (episode steps) in one optimizer step, across all ranks, so that longer rollouts "
        "get more updates. With `max_rollouts`, the learning-rate schedule then follows the rollouts. If unset, "
        "`updates_per_rollout` applies.",
    )
    max_rollouts: int | None = option(
        None,
        "Stop after this many rollouts. If neither this nor `max_steps` is set, `num_train_epochs` sets the length of "
        "the run.",
        INCIDENTAL,
    )
    max_minutes: float | None = option(
        None,
        "Time limit: stop before a rollout that would end after this many minutes. The time includes evaluations and "
        "continues across resumes. The first rollout is always played. On a CPU, unset rollout sizes can shrink to "
        "fit the limit. If unset, there is no limit.",
        INCIDENTAL,
    )
    max_episode_steps: int = option(50, "Maximum number of steps in an episode. Longer episodes are truncated.")
    history_length: int | Unset = chosen_option(
        2,
        "Number of earlier steps (observation and action) shown in each prompt. If unset, 2 to 8: the shorter the "
        "steps, the more are shown.",
    )
    prompt_style: str | Unset = chosen_option(
        "full",
        "'full' is the complete prompt. 'brief' saves time by leaving out the rules, the list of actions and earlier "
        "observations. 'raw' is the task's `prompt` without a chat template. If unset, 'full', or 'raw' for "
        "plain-text prompts with neither tools nor an environment.",
    )
    max_prompt_length: int | Unset = chosen_option(
        2048,
        "Maximum number of tokens in a prompt. A longer prompt loses its oldest history first, then the middle of the "
        "observation; the agent of a `Harness` gets an error instead. If unset, 2,048, or up to 8,192 with a "
        "`Harness`.",
    )
    action_mode: str | Unset = chosen_option(
        "generate",
        "How the model acts. 'generate': it writes its reasoning and an action. 'choose': it picks one of the "
        "admissible actions. 'tool': it calls tools in its chat template's format. If unset, the trainer selects a "
        "mode that suits the model and the environment, or keeps the one that was saved with the model.",
        DEFINES_THE_RUN,
    )
    history: str | Unset = chosen_option(
        "window",
        "How a prompt shows earlier steps. 'window': the last `history_length` steps. 'transcript': all steps, as "
        "chat turns. If unset, 'transcript' in 'tool' mode and otherwise 'window'.",
    )
    retry_malformed: bool | None = chosen_option(
        True,
        "Whether to ask the model again after a reply without an action. False ends the episode there, as in TRL. If "
        "unset, True, except in 'tool' mode with TRL-style reward functions.",
    )
    stop_strings: list[str] | None = option(
        None, "Extra strings that end a reply, except inside the model's reasoning."
    )
    reasoning_markers: list[str] | None = option(
        None, "The two strings that open and close the model's reasoning. If unset, the chat template's are used."
    )
    answer_prefix: str | None = option(
        None, "The text that precedes an answer without reasoning. If unset, the chat template's is used."
    )
    end_of_turn: str | None = option(
        None,
        "The token that ends the model's turn. If unset, the chat template's is used. In 'choose' mode it is scored "
        "after each action, so that an action which is a prefix of another is not favoured; '' turns that off.",
    )
    template_date: str = option(
        "2025-01-01",
        "The date given to chat templates that print one: YYYY-MM-DD or 'today'. The fixed default keeps prompts "
        "reproducible.",
    )
    success_reward: float | None = option(
        None,
        "An episode counts as a success if and only if its return, including `reward_funcs`, is at least this. If "
        "unset, the environment reports success.",
        BUILDS_A_PART,
    )
    eval_top_p: float = option(1.0, "Top-p (nucleus) sampling threshold in evaluation. 1 keeps all tokens.")
    eval_top_k: int = option(0, "Top-k sampling limit in evaluation. 0 keeps all tokens.")
    eval_temperature: float = option(0.4, "Sampling temperature in evaluation. 0 is greedy decoding.")
    share_prefixes: bool = option(
        True,
        "Compute prefixes that prompts or actions share only once. False gives each reply its own padded row.",
        INCIDENTAL,
    )
    max_packed_tokens: int = option(
        2048,
        "Maximum number of tokens in one forward pass that scores replies. A longer sample gets its own pass.",
        INCIDENTAL,
    )
    trainable_layers: int | None = chosen_option(
        None,
        "Train at most this many of the model's last layers, and freeze the rest. It cannot be combined with LoRA. If "
        "unset, all layers are trained, or 8 for a model of 50M parameters or more on a CPU when `learning_rate` is "
        "unset too.",
        DEFINES_THE_RUN,
    )
    train_vision_tower: bool = option(
        False,
        "Also train the vision tower and its projector. By default they are frozen, and each distinct image is "
        "encoded only once.",
        DEFINES_THE_RUN,
    )
    save_rollouts: bool = option(True, "Save each rollout as a Parquet file in `rollouts/` under `output_dir`.")
    environment_workers: int | None = option(
        None,
        "Number of worker processes that step each rank's environments. 0 steps them in the training process. If "
        "unset, 0, or one per core (at most 8) for a factory with `slow = True`, with `environment_timeout` or with "
        "`overlap_environments=True`.",
        INCIDENTAL,
    )
    environment_timeout: float | None = option(
        None,
        "Timeout in seconds for one `reset` or `step`, or between two calls from a `Harness`'s agent. Setting it "
        "turns on workers. If unset, 300 with workers or a `Harness`, and otherwise there is no timeout.",
        INCIDENTAL,
    )
    overlap_environments: bool | None = option(
        None,
        "True turns on workers and lets them step environments while the model acts. False advances all episodes in "
        "lockstep. If unset, the model waits briefly for slow environments. Only False makes a run with workers "
        "exactly reproducible.",
        INCIDENTAL,
    )
    max_dropped_rate: float = option(
        0.5,
        "Stop with an error if more than this fraction of the episodes in a rollout or an evaluation are dropped "
        "because their environment failed.",
    )

    # Inherited, with a different default or a more specific meaning.
    learning_rate: float | Unset = chosen_option(
        1e-6,
        "The initial learning rate. If unset, it is chosen from the model's size, and is higher for adapters and when "
        "only a few layers are trained.",
    )
    max_completion_length: int | Unset = telling_option(
        512,
        "Maximum number of tokens in a reply. If unset, 512. Setting it keeps the trainer from selecting 'choose' "
        "mode for a model that writes actions poorly.",
    )
    num_generations: int = option(8, "Number of episodes played for each task in a rollout.")
    num_generations_eval: int | None = option(
        None, "Number of episodes played for each task in evaluation. If unset, 1.", UNRECORDED
    )
    per_device_train_batch_size: int | Unset = option(
        None,
        "Maximum number of samples (episode steps) in one forward pass of an update. Identical samples count once. If "
        "unset, 8, or 256 on a CPU, where `max_packed_tokens` is the effective limit.",
        UNRECORDED,
    )
    per_device_eval_batch_size: int = option(
        64,
        "Maximum number of prompts in one forward pass while episodes are played, in rollouts and in evaluation.",
        UNRECORDED,
    )
    scale_rewards: str = option(
        "none", "'group' divides advantages by their standard deviation within the group. 'none' leaves them unscaled."
    )
    disable_dropout: bool = option(
        True, "Disable dropout, so that the policy that samples is the same as the one that is trained.", SET_UP
    )
    vllm_importance_sampling_mode: str = option(
        "token_truncate",
        "How importance sampling corrects the mismatch between vLLM's log-probs and the trainer's: 'token_truncate', "
        "'token_mask', 'sequence_truncate' or 'sequence_mask'. TRL's default, 'sequence_mask', would drop long "
        "replies most often.",
    )

    def check(self) -> None:
        super().check()
        self._check_evaluation()
        if self.use_vllm:
            self._check_vllm()
        refuse_unsupported_options(self)
        self.acting_settings()
        for name in (
            "num_iterations",
            "max_packed_tokens",
            "per_device_eval_batch_size",
        ):
            check_count(name, getattr(self, name))
        for name in (
            "tasks_per_rollout",
            "num_generations",
            "updates_per_rollout",
            "samples_per_update",
            "per_device_train_batch_size",
            "max_rollouts",
            "trainable_layers",
            "num_generations_eval",
        ):
            if getattr(self, name) is not None:
                check_count(name, getattr(self, name))
        if self.max_tool_calling_iterations is not None:
            check_count("max_tool_calling_iterations", self.max_tool_calling_iterations, least=0)
        if self.max_minutes is not None:
            check_range("max_minutes", self.max_minutes, low=1e-6)
        if self.max_steps != -1:
            check_count("max_steps", self.max_steps)
        for name in ("beta", "epsilon", "entropy_coef", "learning_rate"):
            check_range(name, self.value_of(name))
        for name in ("temperature", "num_train_epochs"):
            check_range(name, self.value_of(name), low=1e-6)
        if self.epsilon_high is not None:
            check_range("epsilon_high", self.epsilon_high)
        if self.delta is not None:
            check_range("delta", self.delta, low=1)
        check_range("max_dropped_rate", self.max_dropped_rate, high=1)
        if self.environment_workers is not None:
            check_count("environment_workers", self.environment_workers, least=0)
        if self.environment_timeout is not None:
            check_range("environment_timeout", self.environment_timeout, low=0.01)
        for name in ("environment_timeout", "overlap_environments"):
            if getattr(self, name) and self.environment_workers == 0:
                raise ValueError(f"`{name}` needs workers, but `environment_workers` is 0. Unset either.")
        if self.updates_per_rollout and self.samples_per_update:
            raise ValueError(
                f"`updates_per_rollout` is {self.updates_per_rollout} and `samples_per_update` is "
                f"{self.samples_per_update}, but each decides the other. Set only one."
            )

    def _check_evaluation(self) -> None:
        metric = self.metric_for_best_model
        if metric and not (metric.endswith(METRIC_NAMES) or "rewards/" in metric):
            raise ValueError(
                f"`metric_for_best_model` is {self.metric_for_best_model!r}, which evaluation does not measure. Use "
                f"one of {', '.join(METRIC_NAMES)}."
            )
        if self.eval_strategy == "no" and (self.eval_steps or self.save_strategy == "best"):
            name = "`eval_steps`" if self.eval_steps else '`save_strategy="best"`'
            raise ValueError(f'{name} needs evaluations, but `eval_strategy` is "no". Set it to "steps".')

    def _check_vllm(self) -> None:
        check_vllm_mode(self.action_mode)
        check_choice("vllm_mode", self.vllm_mode, ("colocate", "server"))
        modes = [f"{level}_{treatment}" for level in ("token", "sequence") for treatment in ("truncate", "mask")]
        check_choice("vllm_importance_sampling_mode", self.vllm_importance_sampling_mode, modes)
        if self.vllm_max_model_length is not None:
            longest = self.value_of("max_prompt_length") + self.value_of("max_completion_length")
            check_count("vllm_max_model_length", self.vllm_max_model_length, least=longest)

    @property
    def episodes_at_once(self) -> int:
        """The maximum number of episodes that one rank plays concurrently."""
        episodes_per_rank = math.ceil(self.tasks_per_rollout * self.num_generations / self.world_size)
        return max(episodes_per_rank, self.per_device_eval_batch_size)

    @property
    def loading_options(self) -> dict[str, Any]:
        return {"trust_remote_code": self.trust_remote_code, **(self.model_init_kwargs or {})}

    def acting_settings(self) -> ActingSettings:
        names = [setting.name for setting in fields(ActingSettings)]
        return ActingSettings(**{name: self.value_of(CONFIG_NAMES.get(name, name)) for name in names})

"""The settings that all agent trainers share."""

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
    """Settings of `AgentTrainer`: `GRPOConfig` for multi-step episodes. Each field has its help.

    An inherited option works, is harmless, or is refused by name. None means unset: the trainer gives such a setting a
    value in its own copy, `trainer.args`, and never changes this config.
    """

    tasks_per_rollout: int = option(16, "Tasks in one rollout, over all ranks.", DEFINES_THE_RUN)
    updates_per_rollout: int | None = option(
        None, "Optimizer steps in one pass over a rollout. 4 unless this or `samples_per_update` is set."
    )
    samples_per_update: int | None = option(
        None, "Most step samples in one optimizer step, over all ranks. Longer rollouts then get more updates."
    )
    max_rollouts: int | None = option(
        None,
        "Stop after this many rollouts. With neither this nor `max_steps`, `num_train_epochs` decides.",
        INCIDENTAL,
    )
    max_minutes: float | None = option(
        None,
        "Stop sooner, before a rollout that would end after so many minutes of training. On a CPU, the unset sizes of "
        "a rollout shrink to suit it.",
        INCIDENTAL,
    )
    max_episode_steps: int = option(50, "An episode is cut off after this many steps.")
    history_length: int | Unset = chosen_option(
        2, "Earlier observations and actions shown in each prompt. If unset, 2 to 8, by their length."
    )
    prompt_style: str | Unset = chosen_option(
        "full",
        "'brief' leaves out the rules, the list of actions and earlier observations, to save time. 'raw' is a task's "
        "`prompt` without a chat template. If unset, text prompts with neither tools nor an environment have that.",
    )
    max_prompt_length: int | Unset = chosen_option(
        2048,
        "Most tokens in a prompt. The oldest history goes first, then the middle of the observation. The agent of a "
        "`Harness` gets an error instead, and by default up to 8,192 tokens.",
    )
    action_mode: str | Unset = chosen_option(
        "generate",
        "'generate': the model writes its reasoning and an action. 'choose': it picks an admissible one. 'tool': it "
        "calls tools, in its chat template's own way.",
        DEFINES_THE_RUN,
    )
    history: str | Unset = chosen_option(
        "window",
        "'window': the last `history_length` steps. 'transcript': all, as turns. If unset, 'tool' has that.",
    )
    retry_malformed: bool | None = chosen_option(
        True,
        "After a reply without an action, the model is asked again. False ends the episode there, as in TRL. "
        "If unset, False for tools with reward functions in TRL's style.",
    )
    stop_strings: list[str] | None = option(None, "A reply also ends after any of these, outside of a thought.")
    reasoning_markers: list[str] | None = option(None, "What opens and closes a thought, if the template is silent.")
    answer_prefix: str | None = option(None, "The text before an answer without a thought. By default the template's.")
    end_of_turn: str | None = option(
        None, "The token that ends the model's turn. By default the template's. In 'choose', '' scores none."
    )
    template_date: str = option("2025-01-01", "The date for chat templates that write one: YYYY-MM-DD or 'today'.")
    success_reward: float | None = option(
        None,
        "An episode whose return, with that of `reward_funcs`, is at least this is a success, and no other is.",
        BUILDS_A_PART,
    )
    eval_top_p: float = option(1.0, "In evaluation, draw only from the likeliest tokens that make up this share.")
    eval_top_k: int = option(0, "In evaluation, draw only from so many of the likeliest tokens. 0 is all.")
    eval_temperature: float = option(0.4, "The temperature in evaluation. 0 takes the likeliest action or token.")
    share_prefixes: bool = option(
        True, "Compute what prompts or actions share only once. False gives each reply a padded row.", INCIDENTAL
    )
    max_packed_tokens: int = option(
        2048,
        "Most tokens that a scoring pass feeds the model. A sample that is longer gets a pass of its own.",
        INCIDENTAL,
    )
    trainable_layers: int | None = chosen_option(
        None,
        "Train only the last layers, at most this many. If unset: all, or 8 on a CPU if `learning_rate` is too.",
        DEFINES_THE_RUN,
    )
    train_vision_tower: bool = option(
        False,
        "Train the vision tower and its projector too. A frozen tower computes each distinct image only once.",
        DEFINES_THE_RUN,
    )
    save_rollouts: bool = option(True, "Write each rollout to `rollouts/` in the output folder, as Parquet.")
    environment_workers: int | None = option(
        None,
        "Processes that step each rank's environments. 0 is none. If unset, slow environments get a few.",
        INCIDENTAL,
    )
    environment_timeout: float | None = option(
        None,
        "Most seconds for one `reset` or `step`, or between two calls of a `Harness`'s agent. Setting it brings "
        "workers. With workers or a `Harness` it is 300 by default.",
        INCIDENTAL,
    )
    overlap_environments: bool | None = option(
        None,
        "True brings workers, which step while the model acts. False moves all episodes in lock step.",
        INCIDENTAL,
    )
    max_dropped_rate: float = option(
        0.5, "Stop if environments fail in more than this share of the episodes of a rollout or an evaluation."
    )

    # Inherited, with another default or a sharper meaning.
    learning_rate: float | Unset = chosen_option(
        1e-6, "If unset, chosen by the size of the model and by what is trained."
    )
    max_completion_length: int | Unset = telling_option(
        512, "Most tokens in a reply. 512 if unset. Setting it shows that the model is meant to write its replies."
    )
    num_generations: int = option(8, "Episodes for each task of a rollout.")
    num_generations_eval: int | None = option(None, "Episodes for each task in evaluation. 1 if unset.", UNRECORDED)
    per_device_train_batch_size: int | Unset = option(
        None,
        "Most step samples in one forward pass of an update. Identical samples count once. If unset, 8, or 256 on a "
        "CPU, where `max_packed_tokens` is limit enough.",
        UNRECORDED,
    )
    per_device_eval_batch_size: int = option(
        64, "Most prompts in one forward pass while episodes are played.", UNRECORDED
    )
    scale_rewards: str = option("none", "'group' divides advantages by their standard deviation in the group.")
    disable_dropout: bool = option(
        True, "Turn dropout off, so that the sampled and the trained policy are the same.", SET_UP
    )
    vllm_importance_sampling_mode: str = option(
        "token_truncate", "How vLLM's drift is made up for. TRL's 'sequence_mask' would drop long replies most."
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
        """The most that one rank plays side by side."""
        return max(
            -(-self.tasks_per_rollout * self.num_generations // self.world_size), self.per_device_eval_batch_size
        )

    @property
    def loading_options(self) -> dict[str, Any]:
        return {"trust_remote_code": self.trust_remote_code, **(self.model_init_kwargs or {})}

    def acting_settings(self) -> ActingSettings:
        names = [setting.name for setting in fields(ActingSettings)]
        return ActingSettings(**{name: self.value_of(CONFIG_NAMES.get(name, name)) for name in names})

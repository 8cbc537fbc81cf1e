"""The settings that all agent trainers share."""

from dataclasses import dataclass, field, fields
from functools import cached_property
from typing import Any

from trl import GRPOConfig

from trl_agents._utils.checks import check_choice, check_count, check_range
from trl_agents._utils.hardware import has_accelerator, has_bf16
from trl_agents._utils.unset import is_unset, plain, unset
from trl_agents.policy.settings import CONFIG_NAMES, ActingSettings, check_vllm_mode
from trl_agents.rollout.metrics import METRIC_NAMES
from trl_agents.trainers.inherited_options import refuse_unsupported_options


def option(default: Any, text: str) -> Any:
    """A config field whose one description is also its `--help`."""
    return field(default=default, metadata={"help": text})


@dataclass
class AgentConfig(GRPOConfig):
    """Settings of `AgentTrainer`: `GRPOConfig` for multi-step episodes. Each field has its help.

    An inherited option either works or, when set, is refused by name.
    The trainer replaces a default that is `unset(...)` with a value that suits the model and the environment.
    """

    tasks_per_rollout: int = option(16, "Tasks in one rollout, over all ranks.")
    updates_per_rollout: int | None = option(
        None, "Optimizer steps in one pass over a rollout. 4 unless this or `samples_per_update` is set."
    )
    samples_per_update: int | None = option(
        None, "Most step samples in one optimizer step, over all ranks. Longer rollouts then get more updates."
    )
    max_rollouts: int | None = option(
        None, "Stop after this many rollouts. With neither this nor `max_steps`, `num_train_epochs` decides."
    )
    max_episode_steps: int = option(50, "An episode is cut off after this many steps.")
    history_length: int = option(
        unset(2), "Earlier observations and actions shown in each prompt. If unset, 2 to 8, by their length."
    )
    prompt_style: str = option(
        unset("full"), "'brief' leaves out the rules, the list of actions and earlier observations, to save time."
    )
    max_prompt_length: int = option(
        2048, "Most tokens in a prompt. The oldest history goes first, then the middle of the observation."
    )
    action_mode: str = option(
        unset("generate"),
        "'generate': the model writes its reasoning and an action. 'choose': it picks an admissible one. 'tool': it "
        "calls tools, in its chat template's own way.",
    )
    history: str = option(
        unset("window"),
        "'window': the last `history_length` steps. 'transcript': all, as turns. If unset, 'tool' has that.",
    )
    stop_strings: list[str] | None = option(None, "A reply also ends after any of these, outside of a thought.")
    reasoning_markers: list[str] | None = option(None, "What opens and closes a thought, if the template is silent.")
    answer_prefix: str | None = option(None, "The text before an answer without a thought. By default the template's.")
    end_of_turn: str | None = option(None, "The token that ends the model's turn. By default the template's.")
    template_date: str = option("2025-01-01", "The date for chat templates that write one: YYYY-MM-DD or 'today'.")
    success_reward: float | None = option(
        None, "With `reward_funcs`: an episode whose return is at least this is a success, and no other is."
    )
    eval_top_p: float = option(1.0, "In evaluation, draw only from the likeliest tokens that make up this share.")
    eval_top_k: int = option(0, "In evaluation, draw only from so many of the likeliest tokens. 0 is all.")
    eval_temperature: float = option(0.4, "The temperature in evaluation. 0 takes the likeliest action or token.")
    share_prefixes: bool = option(
        True, "Compute what prompts or actions share only once. False gives each reply a padded row."
    )
    max_packed_tokens: int = option(
        2048, "Most tokens that a scoring pass feeds the model. A sample that is longer gets a pass of its own."
    )
    trainable_layers: int | None = option(
        None, "Train only the last layers, at most this many. If unset: all, or 8 on a CPU if `learning_rate` is too."
    )
    save_rollouts: bool = option(True, "Write each rollout to `rollouts/` in the output folder, as Parquet.")
    environment_workers: int | None = option(
        None, "Processes that step each rank's environments. 0 is none. If unset, slow environments get a few."
    )
    environment_timeout: float | None = option(
        None, "Most seconds for one `reset` or `step`. Setting it brings workers, in which it is 300 by default."
    )
    overlap_environments: bool | None = option(
        None, "True brings workers, which step while the model acts. False moves all episodes in lock step."
    )
    max_dropped_rate: float = option(
        0.5, "Stop if environments fail in more than this share of the episodes of a rollout or an evaluation."
    )

    # Inherited, with another default or a sharper meaning.
    learning_rate: float = option(unset(1e-6), "If unset, chosen by the size of the model and by what is trained.")
    num_generations: int = option(8, "Episodes for each task of a rollout.")
    num_generations_eval: int | None = option(None, "Episodes for each task in evaluation. 1 if unset.")
    per_device_train_batch_size: int = option(
        8, "Most step samples in one forward pass of an update. Identical samples count once."
    )
    per_device_eval_batch_size: int = option(64, "Most prompts in one forward pass while episodes are played.")
    scale_rewards: str = option("none", "'group' divides advantages by their standard deviation in the group.")
    disable_dropout: bool = option(True, "Turn dropout off, so that the sampled and the trained policy are the same.")
    vllm_importance_sampling_mode: str = option(
        "token_truncate", "How vLLM's drift is made up for. TRL's 'sequence_mask' would drop long replies most."
    )

    def __post_init__(self) -> None:
        # TRL takes booleans for these two as well.
        self.scale_rewards = {"True": "group", "False": "none"}.get(str(self.scale_rewards), self.scale_rewards)
        self.check()
        self._fit_to_hardware()
        self._judge_by_success()

        # TRL demands groups of two or more that divide its batches. Neither is needed here, so it checks stand-ins.
        groups = self.num_generations, self.num_generations_eval
        self.num_generations, self.num_generations_eval = 2, 1
        self.steps_per_generation: int | None = 2
        super().__post_init__()
        self.num_generations, self.num_generations_eval = groups
        self.generation_batch_size = self.steps_per_generation = self.pad_to_multiple_of = None

    @cached_property
    def chosen(self) -> dict[str, Any]:
        """What a trainer has given the settings that were left unset."""
        return {}

    def left_unset(self, name: str) -> bool:
        """Whether a setting is the trainer's to choose: it has its default, or what `choose` last gave it."""
        value = getattr(self, name)
        return value is None or is_unset(value) or (name in self.chosen and self.chosen[name] == value)

    def choose(self, **values: Any) -> None:
        """Set those of the settings that the user left unset."""
        for name, value in values.items():
            if self.left_unset(name):
                self.chosen[name] = plain(value)
                setattr(self, name, plain(value))

    def open_defaults(self) -> dict[str, Any]:
        """The settings that a trainer may choose, each with the value that holds if it does not."""
        defaults = {setting.name: setting.default for setting in fields(self) if is_unset(setting.default)}
        return defaults | {"trainable_layers": None}

    def check(self) -> None:
        """Raise if a setting cannot work. The trainer asks again, since a config can be changed after it is made."""
        for setting in fields(self):
            # The text "false" would count as true.
            if setting.type in (bool, bool | None) and getattr(self, setting.name) in ("false", "False"):
                raise ValueError(f"`{setting.name}` is {getattr(self, setting.name)!r}, which is text. Use False.")
        self._check_evaluation()
        if self.use_vllm:
            self._check_vllm()
        refuse_unsupported_options(self)
        self.acting_settings()
        for name in (
            "tasks_per_rollout",
            "num_generations",
            "num_iterations",
            "max_packed_tokens",
            "per_device_train_batch_size",
            "per_device_eval_batch_size",
        ):
            check_count(name, getattr(self, name))
        for name in (
            "updates_per_rollout",
            "samples_per_update",
            "max_rollouts",
            "trainable_layers",
            "num_generations_eval",
        ):
            if getattr(self, name) is not None:
                check_count(name, getattr(self, name))
        if self.max_steps != -1:
            check_count("max_steps", self.max_steps)
        for name in ("beta", "epsilon", "entropy_coef", "learning_rate"):
            check_range(name, getattr(self, name))
        for name in ("temperature", "num_train_epochs"):
            check_range(name, getattr(self, name), low=1e-6)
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
        self.metric_for_best_model: str | None
        if (metric := self.metric_for_best_model) and not (metric.endswith(METRIC_NAMES) or "rewards/" in metric):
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
            check_count(
                "vllm_max_model_length",
                self.vllm_max_model_length,
                self.max_prompt_length + self.max_completion_length,
            )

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
        names = (setting.name for setting in fields(ActingSettings))
        return ActingSettings(**{name: getattr(self, CONFIG_NAMES.get(name, name)) for name in names})

    def _judge_by_success(self) -> None:
        """`Trainer` would go by the evaluation loss, and there is none."""
        plateau = self.lr_scheduler_type in ("reduce_lr_on_plateau", "greedy")
        self.lr_scheduler_kwargs: Any
        if self.metric_for_best_model is None and (
            self.load_best_model_at_end or self.save_strategy == "best" or plateau
        ):
            self.metric_for_best_model = "success_rate"
            if plateau and not isinstance(self.lr_scheduler_kwargs, str):
                self.lr_scheduler_kwargs = {"mode": "max", **(self.lr_scheduler_kwargs or {})}

    def _fit_to_hardware(self) -> None:
        """TRL's defaults assume a recent GPU. On a CPU, bf16 and activation checkpointing only cost time."""
        self.use_cpu: bool = self.use_cpu or not has_accelerator()
        self.bf16: bool | None = self.bf16
        if self.bf16 is None and (self.use_cpu or not has_bf16()):
            self.bf16 = False
        # transformers 5.23 renamed this option.
        names = [name for name in ("activation_checkpointing", "gradient_checkpointing") if hasattr(self, name)]
        if self.use_cpu and all(getattr(self, name) is None for name in names):
            setattr(self, names[0], False)

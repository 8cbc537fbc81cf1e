"""Plays episodes with the model that is being trained."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import replace
from typing import Any

from datasets import Dataset

from trl_agents._utils.bars import bar
from trl_agents._utils.ranks import joined, on_every_rank, own_share
from trl_agents._utils.texts import storable
from trl_agents.envs.mix import Source, has_harness
from trl_agents.episodes import Episode
from trl_agents.models.runner import ModelRunner
from trl_agents.policy.backends.transformers import TransformersBackend
from trl_agents.policy.backends.vllm import VLLMBackend
from trl_agents.policy.modes.base import Mode
from trl_agents.policy.protocol import Policy
from trl_agents.policy.settings import CONFIG_NAMES, ActingSettings
from trl_agents.rollout.judges import Judges
from trl_agents.rollout.loop import Assignment, evaluation_assignments
from trl_agents.rollout.metrics import episode_metrics
from trl_agents.rollout.play import play
from trl_agents.rollout.stopwatch import Stopwatch
from trl_agents.rollout.worker_pool import make_pool
from trl_agents.trainers.agent_config import AgentConfig
from trl_agents.trainers.run.stopping import StopSignals


class Player:
    """Holds the environments, the reward functions and the backends, and plays with the settings in `args`.

    Args:
        state_key: Maps an observation to its state key.
        check_held_out: Checks a set of evaluation tasks, and returns whether they are held out.
        make_mode: Builds the action mode (the prompts and the policy) from acting settings.
        gathered_model: Returns a context in which the model's sharded weights are gathered.
        autocast: Returns the mixed-precision context.
        vllm_generation: TRL's connection to vLLM, if vLLM generates the replies.
        has_only_prompts: There are neither tools nor an environment.
        rescores_all: The trainer scores each of vLLM's replies again, however small the drift is.
        shows_bars: Returns whether to show progress bars.
    """

    def __init__(
        self,
        args: AgentConfig,
        environments: Source,
        judges: Judges | None,
        signals: StopSignals,
        *,
        state_key: Callable[[str], str] | None,
        check_held_out: Callable[[Dataset], bool],
        make_mode: Callable[[ActingSettings], Mode],
        gathered_model: Callable[[], AbstractContextManager],
        autocast: Callable[[], AbstractContextManager],
        vllm_generation: Any,
        has_only_prompts: bool,
        rescores_all: bool,
        shows_bars: Callable[[], bool],
    ) -> None:
        self._args = args
        self._environments = environments
        self._judges = judges
        self._signals = signals
        self._gathered_model = gathered_model
        self._autocast = autocast
        self._shows_bars = shows_bars
        self._state_key = state_key
        self._has_only_prompts = has_only_prompts
        self.check_held_out = check_held_out
        self.rescores_all = rescores_all
        self.make_mode = make_mode
        self.mode = make_mode(args.acting_settings())
        self.vllm = VLLMBackend(vllm_generation, signals.check) if vllm_generation else None
        self._runner_settings = _runner_settings(args)
        self.runner = ModelRunner(**self._runner_settings)
        self._pool_settings = _pool_settings(args)
        self.pool = make_pool(environments, **self._pool_settings)

    @property
    def calls_tools(self) -> bool:
        """Whether the model's replies are read as tool calls."""
        return self.mode.settings.action_mode == "tool" and not self._has_only_prompts

    @property
    def has_harness(self) -> bool:
        return has_harness(self._environments)

    def follow_settings(self) -> None:
        """Rebuild the parts whose settings have been changed on `args`."""
        if self._runner_settings != _runner_settings(self._args):
            self._runner_settings = _runner_settings(self._args)
            self.runner = ModelRunner(**self._runner_settings)
        if self._pool_settings != _pool_settings(self._args):
            self.pool.close()
            self._pool_settings = _pool_settings(self._args)
            self.pool = make_pool(self._environments, **self._pool_settings)

    def refuse_changed_prompts(self) -> None:
        """Raise if the acting settings have changed. Evaluation may change them, but training must keep them."""
        made = vars(self.mode.settings)
        for name, value in vars(self._args.acting_settings()).items():
            if value != made[name]:
                name = CONFIG_NAMES.get(name, name)
                raise ValueError(
                    f"`{name}` has been changed since the trainer was made. Make a new one to train with it."
                )

    @contextmanager
    def model_backend(self) -> Iterator[TransformersBackend]:
        """Yield a backend for the current weights. ZeRO-3 gathers them, so all ranks must enter together."""
        with self._gathered_model() as model:
            yield TransformersBackend(model, self.runner, self._args.per_device_eval_batch_size, self._autocast)

    def examine_model(self) -> None:
        """Probe which optimizations the model supports, if not yet known. A resumed run may begin with an update."""
        if not self.runner.is_examined:
            with self._gathered_model() as model:
                TransformersBackend(model, self.runner, autocast=self._autocast)

    def play(
        self,
        policy: AbstractContextManager[Policy],
        assignments: Sequence[Assignment],
        stopwatch: Stopwatch | None = None,
        *,
        total_episodes: int | None = None,
        label: str = "playing",
        trial_steps: int | None = None,
    ) -> list[Episode]:
        """Play the assignments, and return the episodes that were not dropped.

        Args:
            total_episodes: The number of episodes that `max_dropped_rate` applies to, if these are only some.
            trial_steps: Truncate the episodes at this many steps, and call no reward functions.
        """
        args = self._args
        settings = args.acting_settings()
        if trial_steps:
            settings = replace(settings, max_episode_steps=min(args.max_episode_steps, trial_steps))
        with bar(label, len(assignments), "episodes", self._shows_bars()) as progress:
            played = play(
                policy,
                self.pool,
                assignments,
                settings,
                at_once=args.episodes_at_once,
                max_dropped_rate=args.max_dropped_rate,
                overlap=args.overlap_environments,
                judges=None if trial_steps else self._judges,
                total_episodes=total_episodes,
                stopwatch=stopwatch,
                # vLLM's backend checks for a signal between its calls.
                interruptible=nullcontext if self.vllm else self._signals.breakable,
                on_progress=progress.update,
            )
        state_key = self._state_key
        if state_key is None:
            return played.episodes
        return joined(on_every_rank(lambda: [_with_keys(one, state_key) for one in own_share(played.episodes)]))

    def evaluate(self, tasks: Dataset, label: str) -> tuple[list[Episode], dict[str, float]]:
        """Play each task at `eval_temperature`, always with the same seeds. Return the episodes and their metrics."""
        args = self._args
        settings = args.acting_settings()
        mode = self.mode if settings == self.mode.settings else self.make_mode(settings)
        assignments = evaluation_assignments(tasks, args.num_generations_eval or 1, args.seed)
        stopwatch = Stopwatch()
        with stopwatch("evaluation"), self.vllm.loaded() if self.vllm else self.model_backend() as backend:
            episodes = self.play(mode.evaluation_policy(backend), assignments, label=label)
        runtime = stopwatch.metrics()["time/evaluation"]
        logged = self.take_reward_log(episodes)[0]
        return episodes, logged | episode_metrics(episodes, len(assignments)) | {"runtime": runtime}

    def take_reward_log(self, episodes: Sequence[Episode]) -> tuple[dict[str, float], dict[str, list[Any]]]:
        """Return and clear what reward functions passed to `log_metric`, and to `log_extra` for these episodes."""
        if self._judges is None:
            return {}, {}
        return self._judges.log.take_metrics(), self._judges.log.take_extras(episodes)

    def close(self) -> None:
        """Close the environments. Playing again makes new ones."""
        self.pool.close()


def _with_keys(episode: Episode, state_key: Callable[[str], str]) -> Episode:
    keys = [state_key(observation) for observation in episode.observations]
    for key in keys:
        if not isinstance(key, str):
            raise ValueError(f"`state_key` returned a {type(key).__name__}. Return a string.")
    # An empty key would be read as a missing key.
    return episode.with_state_keys([storable(key) or " " for key in keys])


def _runner_settings(args: AgentConfig) -> dict[str, Any]:
    return {"max_packed_tokens": args.max_packed_tokens, "share_prefixes": args.share_prefixes}


def _pool_settings(args: AgentConfig) -> dict[str, Any]:
    return {
        "workers": args.environment_workers,
        "timeout": args.environment_timeout,
        "overlap": args.overlap_environments,
    }

"""Train LLM agents on long, sparse-reward tasks with Hugging Face TRL."""

from typing import TYPE_CHECKING

from trl_agents._utils.errors import EnvironmentFailure
from trl_agents._utils.lazy import lazy_exports
from trl_agents._utils.version import __version__ as __version__
from trl_agents.episodes import Episode, ParsedAction, Situation, Step, TimeStep

if TYPE_CHECKING:
    from trl_agents.agent import Agent
    from trl_agents.evaluation.collecting import collect_episodes
    from trl_agents.storage.hub import push_rollouts
    from trl_agents.storage.tables import episodes_from_rollouts, load_rollouts
    from trl_agents.trainers.agent_config import AgentConfig
    from trl_agents.trainers.agent_trainer import AgentTrainer
    from trl_agents.trainers.imitation_config import ImitationConfig
    from trl_agents.trainers.imitation_trainer import ImitationTrainer
    from trl_agents.trainers.ppo_config import PPOConfig
    from trl_agents.trainers.ppo_trainer import PPOTrainer
    from trl_agents.trainers.ricol_config import RICOLConfig
    from trl_agents.trainers.ricol_trainer import RICOLTrainer
    from trl_agents.trainers.shadow_config import ShadowConfig
    from trl_agents.trainers.shadow_trainer import ShadowTrainer
    from trl_agents.trainers.task_sampling import HalfSolvedSampler, TaskResult

__all__ = [
    "Agent",
    "AgentConfig",
    "AgentTrainer",
    "EnvironmentFailure",
    "Episode",
    "HalfSolvedSampler",
    "ImitationConfig",
    "ImitationTrainer",
    "PPOConfig",
    "PPOTrainer",
    "ParsedAction",
    "RICOLConfig",
    "RICOLTrainer",
    "ShadowConfig",
    "ShadowTrainer",
    "Situation",
    "Step",
    "TaskResult",
    "TimeStep",
    "collect_episodes",
    "episodes_from_rollouts",
    "load_rollouts",
    "push_rollouts",
]

# These pull in torch, TRL or datasets, which takes seconds that environments and credit do not need.
__getattr__, __dir__ = lazy_exports(
    globals(),
    {
        "Agent": "agent",
        "AgentConfig": "trainers.agent_config",
        "AgentTrainer": "trainers.agent_trainer",
        "HalfSolvedSampler": "trainers.task_sampling",
        "PPOConfig": "trainers.ppo_config",
        "PPOTrainer": "trainers.ppo_trainer",
        "TaskResult": "trainers.task_sampling",
        "collect_episodes": "evaluation.collecting",
        "episodes_from_rollouts": "storage.tables",
        "ImitationConfig": "trainers.imitation_config",
        "ImitationTrainer": "trainers.imitation_trainer",
        "load_rollouts": "storage.tables",
        "push_rollouts": "storage.hub",
        "RICOLConfig": "trainers.ricol_config",
        "RICOLTrainer": "trainers.ricol_trainer",
        "ShadowConfig": "trainers.shadow_config",
        "ShadowTrainer": "trainers.shadow_trainer",
    },
)

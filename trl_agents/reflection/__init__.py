"""Critics that give feedback on a step after its episode has ended, and the target that RICOL builds from it."""

from trl_agents.reflection.endpoint_critic import EndpointCritic
from trl_agents.reflection.local_critic import LocalCritic
from trl_agents.reflection.requests import Critic, CriticRequest
from trl_agents.reflection.scripted_critic import ScriptedCritic
from trl_agents.reflection.target import ricol_target

__all__ = ["Critic", "CriticRequest", "EndpointCritic", "LocalCritic", "ScriptedCritic", "ricol_target"]

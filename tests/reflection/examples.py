from trl_agents.episodes import Decision, Step
from trl_agents.reflection import CriticRequest

ACTIONS = ("go", "go north", "wait")


def step(observation="a hall", action="wait", expert_action="go north", reward=0.0, privileged=None):
    return Step(
        observation,
        ACTIONS,
        Decision(action),
        reward,
        False,
        False,
        f"after {observation}",
        ACTIONS,
        privileged=privileged,
        expert_action=expert_action,
    )


def request(seed=0, **fields):
    return CriticRequest("leave", [step(**fields)], success=False, rules="Be quick.", seed=seed)

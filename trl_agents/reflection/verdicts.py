"""The sentence that the built-in critics end their feedback with, and how to check it against an expert."""

from trl_agents.episodes import Step

STYLES = ("name", "verdict")


def naming(action: str) -> str:
    """Style "name": which action is best. A small model follows an order far better than it takes a hint."""
    return f'Reply with the {"word" if action.isalpha() else "text"} "{action}".'


def verdict(action: str, maintain: bool) -> str:
    """Style "verdict", the paper's: only whether to maintain or change the action that was taken."""
    advice = "That was right, so do it again." if maintain else "That was wrong, so pick another action."
    return f"Last time you answered {action}. {advice}"


def agrees_with_expert(feedback: str, step: Step) -> bool | None:
    """Whether feedback is right by the expert, or None if there is no expert or no closing sentence to go by."""
    if step.expert_action is None:
        return None
    rightness = {naming(action): action == step.expert_action for action in step.actions}
    for maintain in (True, False):
        rightness[verdict(step.action, maintain)] = maintain == (step.action == step.expert_action)
    return next((right for sentence, right in rightness.items() if feedback.endswith(sentence)), None)

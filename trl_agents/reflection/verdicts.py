"""The sentence that the built-in critics end their feedback with, and how to check it against an expert."""

from trl_agents.episodes import Step

STYLES = ("name", "verdict")


def naming(action: str) -> str:
    """Return the "name" style's closing sentence. It is an order, which small models follow better than a hint."""
    return f'Reply with the {"word" if action.isalpha() else "text"} "{action}".'


def verdict(action: str, maintain: bool) -> str:
    """Return the closing sentence of the paper's style "verdict": whether to maintain or change the action."""
    advice = "That was right, so do it again." if maintain else "That was wrong, so pick another action."
    return f"Last time you answered {action}. {advice}"


def agrees_with_expert(feedback: str, step: Step) -> bool | None:
    """Return whether the feedback agrees with the expert, or None without an expert action or a closing sentence."""
    if step.expert_action is None:
        return None
    rightness = {naming(action): action == step.expert_action for action in step.actions}
    for maintain in (True, False):
        rightness[verdict(step.action, maintain)] = maintain == (step.action == step.expert_action)
    return next((right for sentence, right in rightness.items() if feedback.endswith(sentence)), None)

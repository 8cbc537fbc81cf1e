"""From a situation to an action: prompts, parsing, sampling and scoring."""

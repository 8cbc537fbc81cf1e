"""The vocabulary of a built-in prompt builder."""


class SummaryWords(tuple[str, ...]):
    """Marks the words of short prompts in which every word matters. `pocket_model` picks its initial weights by it."""

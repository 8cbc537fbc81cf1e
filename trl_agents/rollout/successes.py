"""Decides whether an episode counts as a failure when its environment did not report success."""

from dataclasses import dataclass, field


@dataclass
class SuccessEvidence:
    """Tracks whether each environment has reported success or rewards, by its name in a dict of factories.

    Many environments set `success=True` on a win and nothing otherwise. An unset `success` is therefore a failure if
    the environment has ever set it, or if none of its episodes had a reward or cost. Otherwise success is unknown.
    """

    _reporting: set[str] = field(default_factory=set)
    _rewarding: set[str] = field(default_factory=set)

    def note(self, environment: str, success: bool | None, is_rewarded: bool) -> None:
        """Record an episode. It `is_rewarded` if a step had a reward or a cost, or if reward functions score it."""
        if success is not None:
            self._reporting.add(environment)
        if is_rewarded:
            self._rewarding.add(environment)

    def silence_is_failure(self, environment: str) -> bool:
        return environment in self._reporting or environment not in self._rewarding

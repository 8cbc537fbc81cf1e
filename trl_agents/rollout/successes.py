"""What it means that an environment said nothing of an episode's success."""

from dataclasses import dataclass, field


@dataclass
class SuccessEvidence:
    """What has been seen so far of each environment, by its name in a dict of factories.

    Many environments say `success=True` on a win and nothing otherwise. So silence is a failure in one that has ever
    said True or False, and where no episode has had any reward or cost. Otherwise success is unknown.
    """

    _reporting: set[str] = field(default_factory=set)
    _rewarding: set[str] = field(default_factory=set)

    def note(self, environment: str, success: bool | None, is_rewarded: bool) -> None:
        """Take in an episode. It `is_rewarded` if a step had a reward or a cost, or if reward functions judge it."""
        if success is not None:
            self._reporting.add(environment)
        if is_rewarded:
            self._rewarding.add(environment)

    def silence_is_failure(self, environment: str) -> bool:
        return environment in self._reporting or environment not in self._rewarding

"""Learnt state matching. The same task and actions should give the same text, so any difference is noise.

Two kinds of noise are learnt: positions whose word varies, such as after "request id", and lists whose order varies.
A state's key is its observation with those words masked and those lists sorted. Any other difference separates states.
"""

import re
from collections import Counter, defaultdict
from collections.abc import Callable, Hashable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from functools import cache
from itertools import pairwise
from typing import Any, NamedTuple

from trl_agents.credit.chains import Chain, chains_of
from trl_agents.credit.outline import TIME, Item, Listing, is_word, outline, words_in
from trl_agents.episodes import Episode

# Descriptions of a position in a text, from the most specific to the most general.
Place = tuple[Any, ...]
_MASK = "\0"
# A word at least this long that contains a digit is an id. Shorter ones may be counts, which can really vary.
_ID_LENGTH = 6
# The share of comparisons in which something must differ to be noise. A clock often reads the same in two episodes.
_RATE_OF_IDS = 0.2
_RATE_OF_NUMBERS = 0.6
_RATE_BY_FORM_ALONE = 0.9
_MIN_COMPARISONS = 3
_RATE_OF_ORDERS = 0.25
_LATENCY = re.compile(r"[\d.]+ms|\d+\.\d+s")


class _Seen(NamedTuple):
    """An observation, and the first word of the action that led to it."""

    text: str
    verb: str


@dataclass
class _Tally:
    """Counts how often two episodes were compared at each place, and how often they differed there."""

    compared: Counter[Hashable] = field(default_factory=Counter)
    differed: Counter[Hashable] = field(default_factory=Counter)

    def add(self, place: Place, differs: bool) -> None:
        self.compared.update(set(place))
        if differs:
            self.differed.update(set(place))

    def rate(self, place: Place, fewest: int = 1) -> float | None:
        """Return the rate of differences for the most specific description with at least `fewest` comparisons."""
        known = (one for one in place if self.compared[one] >= fewest)
        return next((self.differed[one] / self.compared[one] for one in known), None)


class Noise:
    """The observation noise that is learnt from groups of episodes. An instance is falsy if no noise was found."""

    def __init__(self, episodes: Sequence[Episode]) -> None:
        self._words = _Tally()
        self._forms = _Tally()
        self._names = _Tally()
        self._orders = _Tally()
        self._outlines: dict[str, Item] = {}
        self._has_noise = False
        self._is_plain = cache(self._decide_if_plain)
        chains = [_in_own_group(chain) for episode in episodes for chain in chains_of(episode)]
        if not _has_differences(chains):
            return
        # The number of episodes in which each word appears.
        self._counts = Counter(word for one in episodes for word in set(words_in("\n".join(one.observations))))
        pairs = list(self._comparable_pairs(chains))
        for first, second in pairs:
            self._compare_words(first, second)
        for first, second in pairs:
            self._compare_orders(first, second)
        differing = (pair for pair in pairs if pair[0].text != pair[1].text)
        self._has_noise = any(self._key(first) == self._key(second) for first, second in differing)

    def __bool__(self) -> bool:
        return self._has_noise

    def keyed(self, episodes: Sequence[Episode]) -> list[Episode]:
        """Return the episodes with a learnt `state_key` wherever they have none."""
        if not self:
            return list(episodes)
        named = _named_things(episodes)
        return [episode.with_state_keys(self._keys(episode, named[episode.group])) for episode in episodes]

    def _keys(self, episode: Episode, named: frozenset[str]) -> list[str]:
        """Return a state key for each step, and one for the final observation."""
        count = len(episode.steps)
        keys = [""] * (count + 1)
        for chain in chains_of(episode):
            places = [*chain.places, count] if chain.places[-1] == count - 1 else chain.places
            for place, seen in zip(places, _observations(chain.episode), strict=False):
                keys[place] = self._key(seen, named)
        return keys

    def _comparable_pairs(self, episodes: Sequence[Episode]) -> Iterator[tuple[_Seen, _Seen]]:
        """Yield pairs of states reached by the same actions and kinds of response. A failed call is another kind."""
        alike = defaultdict(list)
        for episode in _without_keys(episodes):
            history: Hashable = episode.group
            actions = ["", *(step.action for step in episode.steps)]
            for action, seen in zip(actions, _observations(episode), strict=True):
                plain_words = tuple(sorted(filter(self._is_plain, words_in(seen.text))))
                history = hash((history, action, plain_words))
                alike[history].append(seen)
        for states in alike.values():
            yield from pairwise(states)

    def _compare_words(self, first: _Seen, second: _Seen) -> None:
        theirs = defaultdict(list)
        for word, place in self._variable_words(second):
            theirs[place[-1]].append(word)
        anywhere = set(words_in(second.text))
        for word, place in self._variable_words(first):
            if _is_name(word):
                self._names.add((word,), word not in anywhere)
            if place[-1] in theirs:
                differs = word not in theirs[place[-1]]
                self._words.add(place, differs)
                self._forms.add((_form(word),), differs)

    def _compare_orders(self, first: _Seen, second: _Seen) -> None:
        theirs = {(place, tuple(sorted(items))): items for place, items in self._lists(second)}
        for place, items in self._lists(first):
            other = theirs.get((place, tuple(sorted(items))))
            if other and len(set(items)) > 1:
                self._orders.add(place, differs=items != other)

    def _variable_words(self, seen: _Seen) -> list[tuple[str, Place]]:
        found = []

        def note(word: str, place: Place) -> str:
            found.append((word, place))
            return word

        self._render(seen, note, lambda items, _: items)
        return found

    def _lists(self, seen: _Seen) -> list[tuple[Place, list[str]]]:
        """Return the place and the items of each list in the text, with nested lists sorted."""
        found = []

        def note(items: list[str], place: Place) -> list[str]:
            found.append((place, items))
            return sorted(items)

        self._render(seen, self._masked, note)
        return found

    def _key(self, seen: _Seen, named: frozenset[str] = frozenset()) -> str:
        def masked(word: str, place: Place) -> str:
            is_named = (word if len(word) >= _ID_LENGTH else f"{_word_before(place)} {word}") in named
            return word if is_named else self._masked(word, place)

        def ordered(items: list[str], place: Place) -> list[str]:
            return sorted(items) if (self._orders.rate(place) or 0) >= _RATE_OF_ORDERS else items

        return self._render(seen, masked, ordered)

    def _masked(self, word: str, place: Place) -> str:
        # A name that is always the same across episodes is real, even next to noise or in a shuffled list.
        if self._names.rate((word,), _MIN_COMPARISONS) == 0:
            return word
        # Two episodes seldom hit the same tool error, so a latency counts as noise unless it was seen to repeat.
        if _LATENCY.fullmatch(word) or _LATENCY.fullmatch(f"{word}{place[0][1]}"):
            return word if self._words.rate(place) == 0 else _MASK
        if not (len(word) >= _ID_LENGTH or TIME.fullmatch(word)):
            is_noise = (self._words.rate(place, _MIN_COMPARISONS) or 0) >= _RATE_OF_NUMBERS
            return _MASK if is_noise else word
        rate = self._words.rate(place)
        if rate is not None:
            return _MASK if rate >= _RATE_OF_IDS else word
        # This place was never compared between two episodes. A word that only one episode saw is judged by its form.
        is_fresh = self._counts[word] == 1 and _has_digit(word)
        return _MASK if is_fresh and (self._forms.rate((_form(word),)) or 0) >= _RATE_BY_FORM_ALONE else word

    def _render(
        self, seen: _Seen, of_word: Callable[[str, Place], str], of_list: Callable[[list[str], Place], list[str]]
    ) -> str:
        """Rewrite the text, passing each word that could be noise to `of_word` and each list to `of_list`."""

        def render(item: Item, label: tuple[str, ...]) -> str:
            texts = []
            for number, part in enumerate(item):
                if isinstance(part, Listing):
                    texts.append(render_listing(part, label))
                    label = self._label_after(part, label)
                elif is_word(part) and not self._is_plain(part):
                    following = item[number + 1] if number + 1 < len(item) else ""
                    unit = following if isinstance(following, str) and self._is_plain(following) else ""
                    texts.append(of_word(part, _place_of(part, label, unit)))
                    label = (*label[-1:], "#")
                else:
                    texts.append(part)
                    label = (*label[-1:], part) if is_word(part) else label
            return " ".join(texts)

        def render_listing(listing: Listing, label: tuple[str, ...]) -> str:
            place: Place = ((listing.kind, label[-1:], seen.verb),)
            if label or listing.kind == "{":
                place += ((listing.kind, label[-1:]),)
            if listing.kind == "{":
                place += ("{",)
            if listing.kind == "words":
                words = tuple(part for item in listing.items for part in item)
                # A number belongs to the word next to it, so a sentence with numbers is not treated as a list.
                if not all(isinstance(part, str) and is_word(part) and not part.isdecimal() for part in words):
                    return render(words, label)
                texts = render(words, label).split(" ")
                return " ".join(of_list(texts, place) if len(texts) > 1 else texts)
            texts = [render(item, label) for item in listing.items]
            return f"{listing.kind}<{chr(31).join(of_list(texts, place) if len(texts) > 1 else texts)}>"

        if seen.text not in self._outlines:
            self._outlines[seen.text] = outline(seen.text)
        return render(self._outlines[seen.text], ())

    def _label_after(self, listing: Listing, label: tuple[str, ...]) -> tuple[str, ...]:
        """Return the label for the text after `listing`. A quoted word, such as a JSON key, labels what follows it."""
        if listing.kind != '"' or len(listing.items[0]) != 1:
            return label
        (words,) = listing.items[0]
        last = words.items[-1][0] if isinstance(words, Listing) and words.kind == "words" and words.items else None
        if not isinstance(last, str):
            return label
        return (*label[-1:], last if self._is_plain(last) else "#")

    def _decide_if_plain(self, word: str) -> bool:
        """Return whether this is an ordinary word, which is never noise: "ok" and "error" are different outcomes."""
        return is_word(word) and not _has_digit(word) and (len(word) < _ID_LENGTH or self._counts[word] > 1)


def _in_own_group(chain: Chain) -> Episode:
    """Return the chain as an episode grouped by origin. Only chains reached by the same actions should match."""
    return replace(chain.episode, group=f"{chain.episode.group} {chain.origin}") if chain.origin else chain.episode


def _observations(episode: Episode) -> list[_Seen]:
    verbs = ["", *("".join(words_in(step.action)[:1]) for step in episode.steps)]
    return list(map(_Seen, episode.observations, verbs))


def _without_keys(episodes: Sequence[Episode]) -> list[Episode]:
    return [episode for episode in episodes if any(step.state_key is None for step in episode.steps)]


def _has_differences(episodes: Sequence[Episode]) -> bool:
    """Return whether the same task and actions ever gave different texts."""
    first_seen: dict[int, str] = {}
    for episode in _without_keys(episodes):
        history = hash(episode.group)
        for step in episode.steps:
            if first_seen.setdefault(history, step.observation) != step.observation:
                return True
            history = hash((history, step.action))
    return False


def _named_things(episodes: Sequence[Episode]) -> dict[int | str, frozenset[str]]:
    """Return each group's words and word pairs that appear in actions. Anything an action names is not noise."""
    actions: dict[int | str, set[str]] = defaultdict(set)
    for episode in episodes:
        actions[episode.group].update(action for step in episode.steps for action in (step.action, *step.actions))
    named = {}
    for group, texts in actions.items():
        words = [words_in(text) for text in texts]
        named[group] = frozenset(one for some in words for one in (*some, *map(" ".join, pairwise(some))))
    return named


def _place_of(word: str, label: tuple[str, ...], unit: str) -> Place:
    """Describe a word's position by its neighbours and its kind.

    After a name, the most general description omits the kind, because an id can be a short number.
    """
    if TIME.fullmatch(word):
        kind = "time"
    elif len(word) >= _ID_LENGTH:
        kind = "id"
    else:
        kind = "number"
    is_named = label[-1:] not in ((), ("#",))
    return (label, unit, kind), (label[-1:], unit, kind), (label[-1:], unit, None if is_named else kind)


def _word_before(place: Place) -> str:
    return "".join(place[-1][0])


def _has_digit(word: str) -> bool:
    return any(map(str.isdigit, word))


def _is_name(word: str) -> bool:
    return word[0].isalpha() and not TIME.fullmatch(word)


def _form(word: str) -> str:
    """Return the word's pattern of length and punctuation, as in "xxx-xxxx"."""
    return re.sub(r"[^\W_]", "x", word)

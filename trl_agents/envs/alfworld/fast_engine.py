"""A faster engine that gives the stock engine's text. Only this module relies on textworld's private API.

The stock engine translates a game twice at each load and each reset, parses a template for each command at each step,
and keeps its one state inside a copy of the planner. Here textworld's translator and parsers run once for each game,
and an episode is only a state of that shared game.
"""

import json
import re
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping
from functools import cache, lru_cache
from importlib.metadata import PackageNotFoundError, version
from pathlib import Path
from typing import Any

from trl_agents.envs.alfworld.engine import Fact, View
from trl_agents.envs.alfworld.games import Game
from trl_agents.envs.alfworld.planning_task import Operator, PlanningTask
from trl_agents.envs.alfworld.translation import Translation, cached_translation, translate

KNOWN_VERSIONS = {"textworld": ("1.8.0",), "fast-downward-textworld": ("20.6.4",)}

# An episode holds a reference to its own game, so this cache only has to last across the resets of a group.
GAMES_IN_MEMORY = 16
_FEEDBACK_CACHE_SIZE = 2000
_TASK_RULE = re.compile(r'("task"\s*:\s*\[\s*\{\s*"rhs"\s*:\s*)("(?:[^"\\]|\\.)*")(?=\s*\}\s*\])')

# textworld interns its variables and propositions and never frees them, so plain tuples are used instead.
Typed = tuple[str, str]  # An entity or a placeholder: its name and its type.
Binding = dict[Typed, Typed]
Signature = tuple[str, tuple[str, ...]]
Row = tuple[Typed, ...]
Facts = dict[Signature, frozenset[Row]]


def unknown_versions() -> list[str]:
    """Return the installed package versions that this engine has not been tested against."""
    unknown = []
    for package, known in KNOWN_VERSIONS.items():
        try:
            installed = version(package)
        except PackageNotFoundError:
            installed = "of an unknown version"
        if installed not in known:
            unknown.append(f"{package} {installed}")
    return unknown


class FastEngine:
    """Plays games from their compiled form. Translations are cached in `cache_dir`, if it is given."""

    def __init__(self, cache_dir: Path | None = None, games_in_memory: int = GAMES_IN_MEMORY) -> None:
        self._cache_dir = cache_dir
        self._compile = _compiler(games_in_memory)

    def start(self, game: Game) -> View:
        self._game = self._compile(game, self._cache_dir)
        self._state = self._game.task.start
        self._facts = dict(self._game.facts)
        return self._view(self._game.narrate("#intro#", {}, self._facts))

    def step(self, command: str) -> View:
        game = self._game
        operator = self._choices.get(command.strip())
        if operator is None:
            return self._last._replace(text="Nothing happens.")
        self._state = game.task.successor(self._state, operator)
        # As in the stock engine, the facts behind the text get every effect, even one whose condition fails.
        for _, variable, value in operator.effects:
            (name, types), arguments = game.atoms[variable]
            signatures = (name, types), (f"not_{name}", types)
            true = signatures[value]
            false = signatures[1 - value]
            self._facts[true] = self._facts.get(true, frozenset()) | {arguments}
            self._facts[false] = self._facts.get(false, frozenset()) - {arguments}
        return self._view(game.feedback(operator, self._facts))

    def facts(self) -> Iterable[Fact]:
        names = self._game.names
        return [
            (predicate, *(names[entity].strip() for entity, _ in arguments))
            for (predicate, _), rows in self._facts.items()
            for arguments in rows
        ]

    def close(self) -> None:
        pass

    def _view(self, text: str) -> View:
        self._choices = self._game.choices(self._state, self._facts)
        self._last = View(text, tuple(sorted(self._choices)), self._game.task.is_goal(self._state))
        return self._last


class _CompiledGame:
    def __init__(self, game: Game, translation: Translation) -> None:
        from alfworld.agents.utils.misc import Demangler
        from textworld.generator.game import EntityInfo
        from textworld.logic import Type, TypeHierarchy

        self.task = PlanningTask(translation.sas)
        self._actions, self._rules = _read_grammar(game.grammar)
        self._parameters = {
            action: [(name, kind) for name, kind in some] for action, some in translation.parameters.items()
        }
        self._types = TypeHierarchy()
        for kind, supertypes in translation.supertypes.items():
            self._types.add(Type(kind, supertypes))

        def typed(predicate: str, names: Iterable[str]) -> tuple[Signature, tuple[Typed, ...]]:
            arguments = tuple((name, translation.entities[name]) for name in names)
            return (predicate, tuple(kind for _, kind in arguments)), arguments

        parts = (re.findall(r"[^(), ]+", atom) for atom in self.task.atoms)
        self.atoms = [typed(predicate, names) for predicate, *names in parts]
        self._fluents = {prefix + name for (name, _), _ in self.atoms for prefix in ("", "not_")}
        given = [typed(predicate, names) for predicate, *names in translation.facts]
        rows = defaultdict(set)
        for signature, arguments in given + [a for i, a in enumerate(self.atoms) if not self.task.start >> i & 1]:
            rows[signature].add(arguments)
        self.facts: Facts = {signature: frozenset(some) for signature, some in rows.items()}

        self._infos = {e[0]: EntityInfo(*e) for some in rows.values() for arguments in some for e in arguments}
        demangler = Demangler(game_infos=self._infos)
        self.names = {name: demangler.demangle_alfred_name(name) for name in self._infos}
        for name, info in self._infos.items():
            info.name = self.names[name]
            info.definite = "the"
            info.indefinite = "a"
        self._commands: dict[Operator, str] = {}
        self._signatures: dict[tuple[str, Row], list[Signature]] = {}
        # The fluents (changeable facts) read by the text being generated, and by any earlier text of each action.
        self._fluents_read: set[Signature] = set()
        self._read_by_action: dict[str, list[Signature]] = defaultdict(list)
        self._feedbacks: dict[tuple[Any, ...], str] = {}

    def ground(self, operator: Operator) -> tuple[Any, Binding]:
        name, *arguments = operator.name.split()
        pairs = zip(self._parameters[name], arguments, strict=False)
        return self._actions[name], {parameter: (entity, parameter[1]) for parameter, entity in pairs}

    def feedback(self, operator: Operator, facts: Facts) -> str:
        """Return the game's text after an operator. It is cached by the operator and the fluents that it may read."""
        read = self._read_by_action[operator.name.partition(" ")[0]]
        text = self._feedbacks.get((operator, *map(facts.get, read)))
        if text is None:
            action, binding = self.ground(operator)
            self._fluents_read.clear()
            text = self.narrate(action.feedback_rule, binding, facts)
            read.extend(self._fluents_read.difference(read))
            if len(self._feedbacks) >= _FEEDBACK_CACHE_SIZE:
                self._feedbacks.clear()
            self._feedbacks[operator, *map(facts.get, read)] = text
        return text

    def choices(self, state: int, facts: Facts) -> dict[str, Operator]:
        """Return the admissible commands, each with its operator."""
        choices: dict[str, Operator] = {}
        for operator in self.task.applicable(state):
            choices.setdefault(self._commands.get(operator) or self._command(operator, facts), operator)
        return choices

    def _command(self, operator: Operator, facts: Facts) -> str:
        """Return the command for an operator. It is cached unless it depends on a fluent."""
        action, binding = self.ground(operator)
        self._fluents_read.clear()
        command = self.narrate(action.template, binding, facts).format_map(self.names)
        if not self._fluents_read:
            self._commands[operator] = command
        return command

    def narrate(self, template: str, binding: Binding, facts: Facts) -> str:
        return self._expand(_symbols(template), binding, facts)

    def _expand(self, symbols: Iterable[Any], binding: Binding, facts: Facts) -> str:
        return "".join([self._text(symbol, binding, facts) for symbol in symbols])

    def _text(self, symbol: Any, binding: Binding, facts: Facts) -> str:
        match type(symbol).__name__:
            case "TerminalSymbol":
                return str(symbol)
            case "EvalSymbol":
                variables = {name: self._infos[entity] for (name, _), (entity, _) in binding.items()}
                return str(symbol.derive({"variables": variables})[0])
            case "NonterminalSymbol":
                fitting = (r for r in self._rules[str(symbol)] if self._solutions(r.condition, binding, facts))
                return self._expand(next(fitting).rhs, binding, facts)
            case "ConditionalSymbol":
                return "".join(self._items(symbol, binding, facts))
        *most, last = self._items(symbol.symbol, binding, facts) or [self.narrate("#list_empty#", binding, facts)]
        if not most:
            return last
        separator = self.narrate("#list_separator#", binding, facts)
        last_separator = self.narrate("#list_last_separator#", binding, facts)
        return separator.join(most) + last_separator + last

    def _items(self, conditional: Any, binding: Binding, facts: Facts) -> list[str]:
        solutions = self._solutions(conditional.given, binding, facts)
        return [self._text(conditional.expression, solution, facts) for solution in solutions]

    def _solutions(self, query: str | None, binding: Binding, facts: Facts) -> list[Binding]:
        solutions = [binding]
        for name, placeholders in _conjuncts(query) if query else ():
            signatures = self._signatures_of(name, placeholders)
            if name in self._fluents:
                self._fluents_read.update(signatures)
            tables = [facts[one] for one in signatures if one in facts]
            solutions = [
                longer
                for solution in solutions
                for table in tables
                for longer in _matches(solution, placeholders, table)
            ]
        return solutions

    def _signatures_of(self, name: str, placeholders: Row) -> list[Signature]:
        """Return the predicate's signature for each combination of the placeholders' subtypes."""
        if (name, placeholders) not in self._signatures:
            kinds = self._types.multi_subtypes([self._types.get(kind) for _, kind in placeholders])
            self._signatures[name, placeholders] = [(name, tuple(kind.name for kind in some)) for some in kinds]
        return self._signatures[name, placeholders]


def _matches(binding: Binding, placeholders: Row, table: frozenset[Row]) -> Iterator[Binding]:
    """Yield the binding extended by each row that agrees with it. No two placeholders get the same entity."""
    bound = tuple([place for place, placeholder in enumerate(placeholders) if placeholder in binding])
    for row in _index(table, bound).get(tuple([binding[placeholders[place]] for place in bound]), ()):
        extended = binding
        for placeholder, entity in zip(placeholders, row, strict=True):
            if placeholder not in extended and entity not in extended.values():
                extended = {**extended, placeholder: entity}
            elif extended.get(placeholder) != entity:
                break
        else:
            yield extended


@lru_cache(maxsize=4096)
def _index(table: frozenset[Row], places: tuple[int, ...]) -> dict[Row, list[Row]]:
    """Return the sorted rows, indexed by their values at `places`."""
    index = defaultdict(list)
    for row in sorted(table):
        index[tuple([row[place] for place in places])].append(row)
    return dict(index)


@cache
def _compiler(games_in_memory: int) -> Callable[[Game, Path | None], _CompiledGame]:
    """Return a cached compile function that all engines in the process share."""
    return lru_cache(maxsize=games_in_memory)(_compile)


def _compile(game: Game, cache_dir: Path | None) -> _CompiledGame:
    try:
        return _CompiledGame(game, cached_translation(game, cache_dir) if cache_dir else translate(game))
    except ValueError as error:
        raise ValueError(f"The game cannot be played: {error}.") from error


def _read_grammar(grammar: str) -> tuple[Mapping[str, Any], Mapping[str, list[Any]]]:
    """Return a grammar's actions and rules. Games differ only in the task sentence, so the rest is parsed once."""
    from textworld.envs.pddl.textgen import ProductionRule

    matches = list(_TASK_RULE.finditer(grammar))
    if len(matches) != 1:
        return _parse_grammar(grammar)
    actions, rules = _parse_grammar(_TASK_RULE.sub(r'\1"task"', grammar))
    return actions, {**rules, "task": [ProductionRule("task", _symbols(json.loads(matches[0][2])))]}


@lru_cache(maxsize=4)
def _parse_grammar(grammar: str) -> tuple[Mapping[str, Any], Mapping[str, list[Any]]]:
    from textworld.envs.pddl.logic import GameLogic

    logic = GameLogic(domain="", grammar=grammar)
    return logic.actions, dict(logic.grammar._rules)


@lru_cache(maxsize=256)
def _symbols(template: str) -> list[Any]:
    from textworld.envs.pddl.textgen import _parse_and_convert

    return _parse_and_convert(template, rule_name="symbols")


@lru_cache(maxsize=256)
def _conjuncts(query: str) -> list[tuple[str, Row]]:
    from textworld.logic import Rule

    predicates = Rule.parse_conjunctive_query(query).preconditions
    return [(predicate.name, tuple((p.name, p.type) for p in predicate.parameters)) for predicate in predicates]

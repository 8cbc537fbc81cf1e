"""A small synthetic kitchen with all six task types, built on the alfworld package's domain and grammar."""

import random
from pathlib import Path

from trl_agents._utils.hashing import derive_seed
from trl_agents.envs.alfworld.games import TASK_TYPES, Game, task_type

_SCENES = {"train": range(20), "valid_seen": range(100, 104), "valid_unseen": range(200, 204)}
_SURFACES = ("CounterTop", "Shelf", "Cabinet")
_APPLIANCES = ("SinkBasin", "Microwave", "Fridge")
_OPENABLE = ("Cabinet", "Microwave", "Fridge")
_THINGS = ("Apple", "Mug", "Plate", "Potato")
_ADJECTIVES = {"clean": "clean", "heat": "hot", "cool": "cool"}


class DemoGames:
    """Generates each game from its id, which names the task type, the object, its destination and the scene."""

    def task_ids(self, split: str) -> list[str]:
        if split not in _SCENES:
            raise ValueError(f"The demo games have no split {split!r}. Use one of {', '.join(_SCENES)}.")
        ids = []
        for kind in TASK_TYPES:
            for scene in _SCENES[split]:
                rng = random.Random(derive_seed(kind, scene))
                target = "DeskLamp" if kind == "look_at_obj_in_light" else rng.choice(_SURFACES)
                ids.append(f"{split}/{kind}-{rng.choice(_THINGS)}-None-{target}-{scene}/trial_0")
        return ids

    def read(self, task_id: str) -> Game:
        from alfworld.info import ALFRED_PDDL_PATH, ALFRED_TWL2_PATH

        if task_id not in self.task_ids(task_id.partition("/")[0]):
            raise ValueError(f"The task {task_id!r} is not one of the demo games.")
        _, thing, _, target, _ = task_id.split("/")[1].split("-")
        sentence, goal = _goal(task_type(task_id), thing, target)
        grammar = Path(ALFRED_TWL2_PATH).read_text(encoding="utf-8").replace("UNKNOWN GOAL", sentence.lower())
        problem = _problem(random.Random(derive_seed(task_id)), thing, target, goal)
        return Game(Path(ALFRED_PDDL_PATH).read_text(encoding="utf-8"), grammar, problem)


def _goal(kind: str, thing: str, target: str) -> tuple[str, str]:
    """Return the task as a sentence and as a PDDL goal."""
    placed = f"(objectType ?o {thing}Type) (receptacleType ?r {target}Type) (inReceptacle ?o ?r)"
    verb = kind.split("_")[1]
    if verb == "at":
        lit = "(objectType ?p DeskLampType) (isToggled ?p) (inReceptacle ?p ?r) (receptacleAtLocation ?r ?l)"
        body = f"(objectType ?o {thing}Type) (holds agent1 ?o) {lit} (atLocation agent1 ?l)"
        sentence = f"look at {thing} under the desklamp"
        variables = "?p - object ?l - location"
    elif verb == "two":
        body = f"{placed} (objectType ?p {thing}Type) (inReceptacle ?p ?r) (not (= ?o ?p))"
        sentence = f"put two {thing} in {target}"
        variables = "?p - object"
    elif verb in _ADJECTIVES:
        sentence = f"put a {_ADJECTIVES[verb]} {thing} in {target}"
        variables = ""
        body = f"{placed} (is{_ADJECTIVES[verb].title()} ?o)"
    else:
        sentence = f"put a {thing} in {target}"
        variables = ""
        body = placed
    return sentence, f"(exists (?o - object ?r - receptacle {variables}) (and {body}))"


def _problem(rng: random.Random, thing: str, target: str, goal: str) -> str:
    # alfworld numbers the objects whose names contain "_bar_": "apple 1", "apple 2".
    places = [*_SURFACES, *_APPLIANCES]
    things = {f"{thing}_bar_0": thing, **{f"{kind}_bar_1": kind for kind in _THINGS}}
    spots = {name: rng.choice([place for place in _SURFACES if place != target]) for name in things}
    things["DeskLamp_bar_0"] = "DeskLamp"
    spots["DeskLamp_bar_0"] = "Shelf"

    objects = ["agent1 - agent", "loc_bar_start - location", *(f"{k}Type - otype" for k in (*_THINGS, "DeskLamp"))]
    objects += [f"{k}Type - otype" for k in ("Knife", "ButterKnife")] + ["SinkType - rtype"]
    facts = ["(atLocation agent1 loc_bar_start)", "(toggleable DeskLamp_bar_0)"]
    for i, place in enumerate(places):
        name = f"{place.removesuffix('Basin')}_bar_{place}"
        objects += [f"{name} - receptacle", f"{place}Type - rtype", f"loc_bar_{i} - location"]
        facts += [f"(receptacleType {name} {place}Type)", f"(receptacleAtLocation {name} loc_bar_{i})"]
        facts += [f"(canContain {place}Type {kind}Type)" for kind in _THINGS]
        if place in _OPENABLE:
            facts.append(f"(openable {name})")
        for item in (item for item, spot in spots.items() if spot == place):
            facts += [f"(inReceptacle {item} {name})", f"(objectAtLocation {item} loc_bar_{i})"]
    for item, kind in things.items():
        objects.append(f"{item} - object")
        facts.append(f"(objectType {item} {kind}Type)")
        if kind in _THINGS:
            facts += [f"({quality} {item})" for quality in ("pickupable", "cleanable", "heatable", "coolable")]
    return (
        "(define (problem demo) (:domain alfred)\n"
        f"(:objects {' '.join(objects)})\n(:init {' '.join(facts)})\n(:goal {goal}))"
    )

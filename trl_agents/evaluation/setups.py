"""An evaluation's saved setup, and the check that a folder does not hold a different evaluation.

Only names and settings are saved as they are. Whatever may hold a secret is saved as a checksum.
"""

import json
from collections.abc import Mapping
from contextlib import suppress
from importlib.metadata import PackageNotFoundError, version
from pathlib import Path
from typing import Any

from trl_agents._utils.files import write_json
from trl_agents._utils.fingerprints import source_checksum
from trl_agents._utils.hashing import checksum, row_checksum
from trl_agents._utils.held_values import held_values
from trl_agents._utils.references import name_of, unwrapped
from trl_agents._utils.version import __version__
from trl_agents.envs.harness import Harness
from trl_agents.envs.mix import Functions, Mix, Source, code_of, factories_of, suite_code
from trl_agents.envs.suite import suite_attribute
from trl_agents.evaluation.earlier_setups import as_recorded_earlier, is_earlier
from trl_agents.evaluation.held_out import count_trained_on
from trl_agents.evaluation.policies import EvaluatedPolicy
from trl_agents.evaluation.results import CRASH_FILE, FORMAT_VERSION, SETUP_FILE, Evaluation, episode_files, read_setup
from trl_agents.evaluation.tasks import Tasks
from trl_agents.rollout.judges import Judges

_PACKAGES = ("torch", "transformers", "peft", "trl", "datasets", "minigrid", "alfworld", "textworld", "gymnasium")
# These describe the model's training rather than what is played, or are compared separately.
_NOT_COMPARED = ("tasks_trained_on", "trained_in", "trained_with_reward_funcs", "held_values")


def describe_setup(
    facts: Mapping[str, Any], evaluated: EvaluatedPolicy, source: Source, judges: Judges | None, tasks: Tasks
) -> dict[str, Any]:
    packages = {"trl-agents": __version__}
    for name in _PACKAGES:
        with suppress(PackageNotFoundError):
            packages[name] = version(name)
    factories = list(map(code_of, factories_of(source)))
    functions = judges.functions if judges else ()
    setup = {
        "format_version": FORMAT_VERSION,
        **evaluated.facts,
        **facts,
        "environment": _name(source),
        "reward_funcs": dict(zip(judges.names, map(float, judges.weights), strict=True))
        if functions and judges
        else None,
        "success_reward": None if judges is None or judges.success_reward is None else float(judges.success_reward),
        "code": source_checksum([*evaluated.code.values(), *factories, *functions]),
        "tools_code": source_checksum(tool for one in factories if isinstance(one, Functions) for tool in one.tools),
        "held_values": {name: [value] for name, value in values_in_play(evaluated, source, judges).items()},
        "data": _data_version(source, tasks),
        "tasks": len(tasks),
        "tasks_checksum": checksum(map(row_checksum, tasks)),
        "tasks_trained_on": count_trained_on(evaluated.trained_tasks, evaluated.folder, tasks),
        "packages": packages,
    }
    # Round-trip through JSON, so that the setup equals what is read back.
    return json.loads(json.dumps(setup, default=str))


def values_in_play(evaluated: EvaluatedPolicy, source: Source, judges: Judges | None) -> dict[str, str]:
    """Return checksums of the arguments and variables of all user code in the evaluation."""
    parts = dict(evaluated.code)
    factories = source.factories if isinstance(source, Mix) else {"": source}
    for name, factory in factories.items():
        code = factory.tools if isinstance(factory, Functions) else code_of(factory)
        parts[f"environment_factory.{name}".rstrip(".")] = code
    if judges:
        parts |= {f"reward_funcs.{name}": one for name, one in zip(judges.names, judges.functions, strict=True)}
    values = dict(evaluated.checksums)
    for name, part in parts.items():
        values |= held_values(name, part)
    return values


def begin(folder: Path, setup: Mapping[str, Any], source: Source) -> Evaluation:
    """Start an evaluation in the folder, or resume it if the folder has the same setup."""
    if not (folder / SETUP_FILE).exists() and any(folder.glob("[!.]*")):
        raise FileExistsError(f"{folder} is not empty, and holds no evaluation. Choose another `output_dir`.")
    if not episode_files(folder):
        (folder / CRASH_FILE).unlink(missing_ok=True)
        write_json(folder / SETUP_FILE, setup)
    found = Evaluation.load(folder)
    ignored = set(_NOT_COMPARED)
    if "weights" in setup and "weights" in found.setup:
        # A model is identified by its weights, whatever its path.
        ignored.add("policy")
    if not found.missing:
        ignored.add("packages")
    wanted = as_recorded_earlier(setup, source, found.setup) if is_earlier(found.setup) else setup
    for name, value in wanted.items():
        if name not in ignored and found.setup.get(name) != value:
            raise _refusal(folder, f"its `{name}` is {found.setup.get(name)!r}, and this one's is {value!r}")
    if is_earlier(found.setup):
        write_json(folder / SETUP_FILE, {**setup, "packages": found.setup["packages"]})
        return Evaluation.load(folder)
    stored = found.setup["held_values"]
    for name in sorted(stored.keys() | setup["held_values"].keys()):
        (value,) = setup["held_values"].get(name, [None])
        if value not in stored.get(name, [None]):
            raise _refusal(folder, f"its `{name}` had another value")
    return found


def note_values(folder: Path, values: Mapping[str, str]) -> None:
    """Save these checksums as accepted too, since playing may change a variable such as a cache or a counter."""
    setup = read_setup(folder)
    stored = setup["held_values"]
    for name in sorted(stored.keys() | values.keys()):
        accepted = stored.setdefault(name, [None])
        if values.get(name) not in accepted:
            accepted.append(values.get(name))
    write_json(folder / SETUP_FILE, setup)


def _refusal(folder: Path, difference: str) -> FileExistsError:
    return FileExistsError(
        f"{folder} holds another evaluation: {difference}. Choose another `output_dir`, or delete that one."
    )


def _name(source: Source) -> str:
    """Return the environment's name. Only a built-in suite is shown with its options."""
    if isinstance(source, Mix):
        return ", ".join(f"{name}: {_name(factory)}" for name, factory in source.factories.items())
    if isinstance(source, Functions | Harness):
        return repr(source)
    return suite_code(source) or name_of(unwrapped(source))


def _data_version(source: Source, tasks: Tasks) -> Any:
    if isinstance(source, Mix):
        routed = list(map(source.route, tasks))
        return {
            name: _data_version(factory, [task for wanted, task in routed if wanted is factory])
            for name, factory in source.factories.items()
        }
    method = suite_attribute(source, "data_version")
    return method(tasks) if method else None

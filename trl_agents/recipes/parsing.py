"""Settings from flags and from a YAML file: TRL's parser, with errors that name the setting."""

import argparse
import json
import os
import re
from collections.abc import Iterable, Mapping, Sequence
from difflib import get_close_matches
from pathlib import Path
from typing import Any, NoReturn

import yaml
from trl import TrlParser

from trl_agents.trainers.options import declared_fallbacks


class SettingsParser(TrlParser):
    """Each field of the dataclasses is a flag, and a name in the file of `--config`."""

    def __init__(self, classes: Sequence[type], prog: str | None = None) -> None:
        usage = "%(prog)s [--config FILE.yaml] [--SETTING VALUE ...]"
        super().__init__(list(classes), prog=prog, allow_abbrev=False, usage=usage)
        self.add_argument("--config", metavar="FILE.yaml", help="A file of settings, by the names of these flags.")
        self.fallbacks = {name: value for one in classes for name, value in declared_fallbacks(one).items()}

    def error(self, message: str) -> NoReturn:
        raise ValueError(f"{message}. See `--help`.")

    def read(self, flags: Sequence[str]) -> tuple[dict[str, Any], dict[str, Any]]:
        """Return the file's settings, and those merged with the flags. Flags override the file."""
        strays = [flag.partition("=")[0] for flag in self.parse_known_args(flags)[1] if flag.startswith("--")]
        self._refuse_unknown(strays, "The command")
        given = self._given(flags)
        from_file = self._read_config(Path(given["config"])) if "config" in given else {}
        return from_file, from_file | given

    def instances(self, defaults: Mapping[str, Any], flags: Sequence[str]) -> tuple[Any, ...]:
        """Return an instance of each dataclass, with values from the flags or else from `defaults`."""
        self.set_defaults_with_config(**defaults)
        try:
            parsed = self.parse_args_into_dataclasses(flags, look_for_args_file=False)
        except json.JSONDecodeError as error:
            raise ValueError(f"A flag's value is not valid JSON ({error}).") from None
        # The last item holds the flags that belong to no dataclass.
        return tuple(parsed[:-1])

    def _refuse_unknown(self, names: Iterable[str], where: str) -> None:
        known = vars(self.parse_args([]))
        listed = [name + _suggestion(name.lstrip("-"), known) for name in sorted(names)]
        if listed:
            raise ValueError(f"{where} has unknown settings: {', '.join(listed)}. See `--help` for the names.")

    def _given(self, flags: Sequence[str]) -> dict[str, Any]:
        """Return the values of only the flags that were passed."""
        unset = object()
        namespace = argparse.Namespace(**dict.fromkeys(vars(self.parse_args([])), unset))
        return {name: value for name, value in vars(self.parse_args(flags, namespace)).items() if value is not unset}

    def _read_config(self, path: Path) -> dict[str, Any]:
        settings, written = read_yaml(path)
        if not isinstance(settings.pop("env", None) or {}, dict):
            raise ValueError(f"{path}: `env` must hold lines of the form `NAME: value`.")
        os.environ.update(written.get("env") or {})
        defaults = vars(self.parse_args([]))
        self._refuse_unknown(map(str, settings.keys() - defaults.keys()), str(path))
        for name, value in settings.items():
            if value is None and (defaults[name] is not None or (name in self.fallbacks and not written[name])):
                raise ValueError(f"{path}: `{name}` has no value. Give it one, or remove the line.")
        # YAML reads `save_strategy: no` as a boolean, and numbers may be quoted, so parse each value like its flag.
        plain = [name for name, value in settings.items() if not isinstance(value, list | dict | None)]
        try:
            return settings | self._given([f"--{name}={written[name]}" for name in plain])
        except ValueError as error:
            raise ValueError(f"{path}: {error}") from None


def read_yaml(path: Path) -> tuple[dict[str, Any], dict[str, Any]]:
    """Return a file's settings twice: as parsed by YAML, and as raw strings."""
    try:
        # Given bytes, YAML detects the encoding and skips a byte-order mark.
        content = path.read_bytes()
        settings = yaml.load(content, _Loader)
        written = yaml.load(content, yaml.BaseLoader)
    except yaml.MarkedYAMLError as error:
        # YAML's own message quotes the line, which may contain a secret.
        line = error.problem_mark.line + 1 if error.problem_mark else "?"
        raise ValueError(f"{path} is not valid YAML, at line {line}: {error.problem}") from None
    except yaml.YAMLError as error:
        raise ValueError(f"{path} is not valid YAML: {error}") from None
    if not isinstance(settings, dict):
        raise ValueError(f"{path} has no settings. Write lines of the form `name: value`.")
    lines: dict[str, int] = {}
    root: Any = yaml.compose(content, yaml.BaseLoader)
    for key, _ in root.value:
        # YAML would silently keep the last value of a duplicate key.
        line = key.start_mark.line + 1
        if key.value in lines:
            raise ValueError(f"{path}: `{key.value}` is set twice, at lines {lines[key.value]} and {line}. Keep one.")
        lines[key.value] = line
    return settings, written


def _suggestion(name: str, known: Iterable[str]) -> str:
    """Return a "did you mean" hint. A renamed setting has often just lost a prefix, as `torch_dtype` did."""
    guesses = [one for one in known if name.endswith(f"_{one}")] or get_close_matches(name, known, n=1)
    return f" (did you mean {max(guesses, key=len)}?)" if guesses else ""


class _Loader(yaml.SafeLoader):
    """Reads `1e-6` as a number, as YAML 1.2 does."""


_Loader.add_implicit_resolver("tag:yaml.org,2002:float", re.compile(r"[-+]?\d+\.?\d*[eE][-+]?\d+$"), "-+0123456789")

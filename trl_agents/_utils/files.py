"""Atomic file writes, and detection of truncated files."""

import json
import os
import re
import zipfile
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

_HUB_OPTIONS = ("revision", "token", "cache_dir", "subfolder", "local_files_only")


def local_path(path: str | Path) -> Path:
    """Return the absolute path, which stays valid if the working directory changes. A URL is an error."""
    if re.match(r"[a-zA-Z][\w+]+://", str(path)):
        raise ValueError(f"{path} is an address, and not a folder of this machine. Use a local one, or mount it.")
    return Path(path).expanduser().absolute()


@contextmanager
def replacing(path: Path, writer: str = "") -> Iterator[Path]:
    """Yield a temporary file that replaces `path` if the block succeeds. An `OSError` names `path`.

    Processes that may write the same file at the same time must each pass a different `writer`.
    """
    # `datasets` skips hidden files, so a killed write cannot corrupt a dataset's folder. The path is absolute because
    # pyarrow reads a relative path with a colon as a URL.
    partial = path.with_name(f".{path.name}{writer}.partial").absolute()
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        try:
            yield partial
            os.replace(partial, path)
        finally:
            partial.unlink(missing_ok=True)
    except OSError as error:
        if error.errno is None:
            raise
        raise OSError(error.errno, os.strerror(error.errno), str(path)) from error


def write_text(path: Path, text: str) -> None:
    with replacing(path) as partial:
        partial.write_text(text, encoding="utf-8")


def write_json(path: Path, content: Any) -> None:
    write_text(path, json.dumps(content, indent=2, default=_plain_number) + "\n")


def check_not_truncated(paths: Iterable[Path]) -> None:
    """Raise an error that names the first damaged file, which the libraries' own errors do not.

    Only the header or the index of a weights file is read.
    """
    from safetensors import SafetensorError, safe_open

    for path in paths:
        try:
            if path.suffix == ".safetensors":
                safe_open(path, "numpy")
            elif path.suffix in (".pt", ".pth"):
                zipfile.ZipFile(path).close()
            elif path.suffix == ".json":
                json.loads(path.read_bytes())
        except (SafetensorError, zipfile.BadZipFile, ValueError) as error:
            raise ValueError(f"{path} is damaged ({error}). If it was cut short, copy it again.") from None


def hub_options(model_init_kwargs: Mapping[str, Any]) -> dict[str, Any]:
    """Return the options of `from_pretrained` that locate a model's files."""
    return {name: model_init_kwargs[name] for name in _HUB_OPTIONS if name in model_init_kwargs}


def _plain_number(value: Any) -> Any:
    """Convert a numpy scalar, as hyperparameter sweeps pass, to a Python number."""
    return value.item()

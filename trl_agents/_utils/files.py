"""Files that are whole: writing one whole or not at all, and telling one that was cut short."""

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
    """The place that a path names now, whatever the working directory becomes."""
    if re.match(r"[a-zA-Z][\w+]+://", str(path)):
        raise ValueError(f"{path} is an address, and not a folder of this machine. Use a local one, or mount it.")
    return Path(path).expanduser().absolute()


@contextmanager
def replacing(path: Path, writer: str = "") -> Iterator[Path]:
    """A scratch file that takes the place of `path` if the block succeeds. An `OSError` names `path`.

    Processes that may write the same file at once each give a `writer` of their own.
    """
    # `datasets` skips hidden files, so a write that is killed cannot spoil a folder of them.
    # And pyarrow would take a relative path with a colon for an address.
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


def check_whole(paths: Iterable[Path]) -> None:
    """Their readers' own errors do not say which file it is. Of weights, only the header or the index is read."""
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
    """Those that say where a model's files are."""
    return {name: model_init_kwargs[name] for name in _HUB_OPTIONS if name in model_init_kwargs}


def _plain_number(value: Any) -> Any:
    """A sweep over settings hands us numpy's."""
    return value.item()

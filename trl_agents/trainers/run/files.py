"""A run's output folder: finding complete checkpoints, choosing where to start, and keeping runs apart."""

import base64
import gzip
import json
import logging
import shutil
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import asdict, dataclass, replace
from itertools import count
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError

from trl_agents._utils.files import check_not_truncated, write_json
from trl_agents._utils.ranks import on_every_rank
from trl_agents.episodes import EncodedImage, ImageToken, Query, Response, image_tokens
from trl_agents.objectives.batching import Sample
from trl_agents.policy.settings import AGENT_FILE, INCOMPLETE, read_agent_file
from trl_agents.storage.format import ROLLOUT_FOLDER
from trl_agents.trainers.run.model_card import holds_someones_readme

logger = logging.getLogger(__name__)

_TRAINER_STATE = "trainer_state.json"
_TIME_USED = "time_used.json"
_PENDING = "pending_updates.json.gz"
# Any of these would be overwritten.
_SAVED_MODEL = (AGENT_FILE, "config.json", "adapter_config.json")
# A resumed run does not read these files, or has its own message if they are missing.
_OPTIONAL_FILES = ("README", "optimizer", "scheduler", "rng_state", "training_args", "tokenizer", "chat_template", ".")


@dataclass(frozen=True)
class Position:
    """How far a run has come.

    Attributes:
        pending: The last rollout's remaining updates, out of `update_count`.
        due: The actions deferred to the end of that rollout: "save", "evaluation".
        seconds: The time that counts against `max_minutes`.
    """

    rollouts: int = 0
    steps: int = 0
    pending: Sequence[Sequence[Sample]] = ()
    update_count: int = 1
    due: tuple[str, ...] = ()
    seconds: float = 0.0


def mark_incomplete(folder: Path) -> None:
    folder.mkdir(parents=True, exist_ok=True)
    (folder / INCOMPLETE).write_text("This was not written to its end. Do not use it.\n", encoding="utf-8")


def begin_saving(folder: Path, is_trained: bool, is_adapter: bool) -> None:
    # This happens when a notebook is rerun: `train` rejects the folder, and the next cell saves.
    if not is_trained and (folder / AGENT_FILE).exists() and read_agent_file(folder / AGENT_FILE)["steps"]:
        raise FileExistsError(f"{folder} holds a trained model, and this one is untrained. Choose another folder.")
    # Loaders would put the adapter on the model, whichever was saved last.
    if any(folder.glob("model*.safetensors" if is_adapter else "adapter_config.json")):
        held = "a whole model, and this is an adapter" if is_adapter else "an adapter, and this is a whole model"
        raise FileExistsError(f"{folder} holds {held}. Choose another folder.")
    mark_incomplete(folder)


def on_saving_ranks(args: Any, write: Callable[..., object], *arguments: Any) -> None:
    """Write files on the rank that saves, or on each node's. The others wait, and share any error."""
    on_every_rank(lambda: write(*arguments) if args.should_save else None)


def finish_checkpoint(folder: Path, position: Position) -> None:
    if position.seconds:
        write_json(folder / _TIME_USED, {"seconds": position.seconds})
    if position.pending or position.due:
        updates = [[_stored(sample) for sample in update] for update in position.pending]
        owed = {"update_count": position.update_count, "updates": updates, "due": position.due}
        prompts = (sample.response.query.prompt for update in position.pending for sample in update)
        tokens = {token for prompt in prompts for token in image_tokens(prompt)}
        content = json.dumps(owed | {"images": list(map(_stored_image, sorted(tokens)))})
        (folder / _PENDING).write_bytes(gzip.compress(content.encode(), compresslevel=1))
    # List the files, so that resuming notices a copy that has lost one.
    names = sorted(path.name for path in folder.glob("*.*") if not path.name.startswith(_OPTIONAL_FILES))
    write_json(folder / AGENT_FILE, read_agent_file(folder / AGENT_FILE) | {"files": names})
    (folder / INCOMPLETE).unlink()


@contextmanager
def naming_write_errors(folder: Path) -> Iterator[None]:
    """Re-raise write errors with the path, which torch's and safetensors' errors for a full disk leave out."""
    try:
        yield
    except torch.OutOfMemoryError:
        raise
    except (OSError, RuntimeError, SafetensorError) as error:
        raise OSError(
            f"Could not write {folder}, whose disk has {free_gigabytes(folder):.2f} GB free ({error}). Any "
            "earlier checkpoint is intact and can be resumed. `save_total_limit` bounds their number."
        ) from error


def free_gigabytes(folder: Path) -> float:
    return shutil.disk_usage(nearest_existing(folder)).free / 1e9


def nearest_existing(folder: Path) -> Path:
    return next(place for place in (folder, *folder.absolute().parents) if place.exists())


def is_whole(checkpoint: Path) -> bool:
    return (checkpoint / _TRAINER_STATE).is_file() and not (checkpoint / INCOMPLETE).exists()


def checkpoints(output_dir: Path) -> dict[int, Path]:
    """Return all checkpoints, complete or not, keyed and sorted by step."""
    steps = {path: path.name.removeprefix("checkpoint-") for path in output_dir.glob("checkpoint-*") if path.is_dir()}
    return dict(sorted((int(step), path) for path, step in steps.items() if step.isdecimal()))


def whole_checkpoints(output_dir: Path) -> list[Path]:
    return [path for path in checkpoints(output_dir).values() if is_whole(path)]


def has_optimizer_state(checkpoint: Path) -> bool:
    return (checkpoint / "optimizer.pt").exists() or any(checkpoint.glob("global_step*"))


def read_position(checkpoint: Path) -> Position:
    check_not_truncated(checkpoint.rglob("*.*"))
    content = read_agent_file(checkpoint / AGENT_FILE)
    try:
        rollouts = int(content["rollouts"])
        steps = int(content["steps"])
        position = Position(rollouts, steps)
        if (checkpoint / _PENDING).exists():
            owed = json.loads(gzip.decompress((checkpoint / _PENDING).read_bytes()))
            tokens = {int(token): token for token in map(_image_token, owed.get("images", ()))}
            updates = [[_sample(fields, tokens) for fields in update] for update in owed["updates"]]
            position = Position(rollouts, steps, updates, owed["update_count"], tuple(owed["due"]))
        if (checkpoint / _TIME_USED).exists():
            position = replace(position, seconds=float(json.loads((checkpoint / _TIME_USED).read_bytes())["seconds"]))
    except (ValueError, KeyError, TypeError, OSError, EOFError) as error:
        raise ValueError(f"Cannot resume from {checkpoint}: it is damaged ({error!r}).") from error
    return position


def _stored(sample: Sample) -> dict[str, Any]:
    fields = asdict(sample)
    return {"draw": fields.pop("response"), **fields}


def _stored_image(token: ImageToken) -> dict[str, Any]:
    image = asdict(token.image) | {"data": base64.b64encode(token.image.data).decode()}
    return image | {"placeholder": token.placeholder, "count": token.count}


def _image_token(fields: dict[str, Any]) -> ImageToken:
    image = EncodedImage(fields["id"], tuple(fields["size"]), base64.b64decode(fields["data"]))
    return ImageToken(image, fields["placeholder"], fields["count"])


def _sample(fields: dict[str, Any], tokens: dict[int, ImageToken]) -> Sample:
    def frozen(value: Any) -> Any:
        if isinstance(value, dict):
            return {name: frozen(part) for name, part in value.items()}
        return tuple(map(frozen, value)) if isinstance(value, list) else value

    fields = frozen(fields)
    response = fields.pop("draw")
    # Some 0.1.0 checkpoints store an objective's values beside the other fields.
    fields.setdefault("values", {name: fields.pop(name) for name in fields.keys() & {"advantage", "target"}})
    query = Query(**response["query"])
    query = replace(query, prompt=tuple(tokens[token] if token < 0 else token for token in query.prompt))
    return Sample(Response(**response | {"query": query}), **fields)


def wants_to_resume(resume: str | Path | bool | None) -> bool:
    """Whether `resume` asks to resume. From the command line, True and False arrive as strings."""
    return bool(resume) and str(resume).lower() != "false"


def wants_the_newest(resume: str | Path | bool | None) -> bool:
    return str(resume).lower() == "true"


def starting_checkpoint(output_dir: Path, resume: str | Path | bool | None) -> Path | None:
    """Return the checkpoint that a run starts from, or None to start at the beginning."""
    whole = whole_checkpoints(output_dir)
    if not whole and holds_someones_readme(output_dir):
        raise FileExistsError(
            f"{output_dir / 'README.md'} is not a model's card of ours. Choose another `output_dir`."
        )
    if not wants_to_resume(resume):
        if holds_a_run(output_dir):
            other_way = "set `resume_from_checkpoint` to True" if whole else "delete it"
            raise FileExistsError(
                f"{output_dir} already holds a run or a model. Choose another `output_dir`, or {other_way}."
            )
        return None
    if wants_the_newest(resume):
        saved = any((output_dir / name).exists() for name in _SAVED_MODEL)
        if saved and not whole and not (output_dir / INCOMPLETE).exists():
            raise ValueError(
                f"{output_dir} holds a saved model but no checkpoint. Start a new run with it as `model`."
            )
        return whole[-1] if whole else None
    checkpoint = Path(str(resume)).expanduser()
    if holds_rollouts_or_checkpoints(checkpoint):
        raise ValueError(
            f"{checkpoint} is a run's folder. Make it the `output_dir`, and `resume_from_checkpoint` True."
        )
    if not is_whole(checkpoint):
        raise ValueError(f"Cannot resume from {checkpoint}: it is no checkpoint, or was not written to its end.")
    if checkpoint.resolve().parent != output_dir.resolve() and holds_a_run(output_dir):
        raise FileExistsError(
            f"{output_dir} holds a run that {checkpoint} is no part of. Choose another `output_dir`."
        )
    return checkpoint


def rewind(output_dir: Path, position: Position) -> None:
    """Move aside what came after `position`, which will be played again. Only incomplete checkpoints are deleted."""
    for checkpoint in checkpoints(output_dir).values():
        if (checkpoint / INCOMPLETE).exists():
            shutil.rmtree(checkpoint)
    rollouts = {path: path.stem.removeprefix("rollout-") for path in output_dir.glob(f"{ROLLOUT_FOLDER}/*.parquet")}
    later = [path for path, number in rollouts.items() if number.isdecimal() and int(number) >= position.rollouts]
    later += [path for step, path in checkpoints(output_dir).items() if step > position.steps]
    if later:
        candidates = (output_dir / "_superseded" / str(number) for number in count(1))
        superseded = next(folder for folder in candidates if not folder.exists())
        superseded.mkdir(parents=True)
        for path in later:
            path.rename(superseded / path.name)
        logger.warning(
            f"The run goes on from rollout {position.rollouts}. What had come after that is now in {superseded}."
        )


def holds_rollouts_or_checkpoints(folder: Path) -> bool:
    return any(folder.glob(f"{ROLLOUT_FOLDER}/*.parquet")) or any(folder.glob("checkpoint-*"))


def holds_a_run(folder: Path) -> bool:
    return holds_rollouts_or_checkpoints(folder) or any((folder / name).exists() for name in _SAVED_MODEL)


def unused_folder(stem: str) -> str:
    """Return `stem`, or the first of `stem-2`, `stem-3`, … that holds no run."""
    folder = stem
    number = 1
    while holds_a_run(Path(folder)):
        number += 1
        folder = f"{stem}-{number}"
    return folder

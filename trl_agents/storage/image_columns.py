"""The images of episodes as columns, which `datasets` opens as `Image` features.

`image_ids` and `next_image_ids` are the hashes that credit compares. `images` has a step's own images, and then any of
the goal or of its messages that the episode has not had before. `next_images` has those that only end an episode.
"""

import json
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import pyarrow as pa

from trl_agents._utils.images import images_in, is_image, read_image, task_images
from trl_agents.episodes import EncodedImage, Episode, Images

_COLUMNS = ("images", "next_images")
IMAGE_FIELDS = {
    **dict.fromkeys(("image_ids", "next_image_ids"), pa.list_(pa.string())),
    **dict.fromkeys(_COLUMNS, pa.list_(pa.struct({"bytes": pa.binary(), "path": pa.string()}))),
}
_FEATURES = {name: {"feature": {"_type": "Image"}, "_type": "List"} for name in _COLUMNS}
# For a table's metadata.
IMAGE_FEATURES = {b"huggingface": json.dumps({"info": {"features": _FEATURES}}).encode()}


def image_columns(episodes: Sequence[Episode]) -> Iterator[tuple[int, dict[str, Any]]]:
    """Yield the number and the columns of each row that has images."""
    of_steps = {image for episode in episodes for step in episode.steps for image in step.images}
    number = 0
    for episode in episodes:
        seen: set[EncodedImage] = set()
        for step in episode.steps:
            chat = step.decision.chat
            others = dict.fromkeys([*episode.goal_images, *images_in(chat.messages if chat else ())])
            if step.images or step.next_images or others:
                seen.update(step.images)
                images = [*step.images, *(image for image in others if image not in seen)]
                seen.update(others)
                columns = {
                    "image_ids": ids_of(step.images),
                    "next_image_ids": ids_of(step.next_images),
                    "images": stored(images),
                    "next_images": stored([image for image in step.next_images if image not in of_steps]),
                }
                yield number, columns
            number += 1


def ids_of(images: Sequence[EncodedImage]) -> list[str]:
    return [image.id for image in images]


def stored(images: Sequence[EncodedImage]) -> list[dict[str, Any]]:
    """Return images in the form of the `Image` feature, with each image's id as its `path`."""
    return [{"bytes": image.data, "path": image.id} for image in images if image.data]


def images_of_row(row: Mapping[str, Any], place: str) -> Images:
    """Return a row's images. Other values are skipped, since another framework may use these column names."""
    values = [value for name in _COLUMNS if isinstance(row.get(name), list) for value in row[name] if is_image(value)]
    try:
        return tuple(map(read_image, values))
    except ValueError as error:
        raise ValueError(f"{place}, `images`: {error}") from None


def logged_images(row: Mapping[str, Any], place: str) -> dict[str, Any]:
    """Return the image columns for a logged step with `image` or `images`, which may be data URLs from JSON."""
    try:
        if row.get("image_ids") is not None:
            return {name: stored(list(map(read_image, row[name]))) for name in _COLUMNS if row.get(name)}
        images = task_images(row)
    except ValueError as error:
        raise ValueError(f"{place}, {error}") from None
    return {"images": stored(images), "image_ids": ids_of(images)} if images else {}

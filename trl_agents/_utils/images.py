"""Reads images, and handles messages that contain them.

In text, an image is represented by its `mark`, so code that joins, compares or caches texts also tells images apart. A
message's `images` holds the images whose marks are in its content. A mark without its image is plain text.
"""

import base64
import hashlib
import io
import re
from collections.abc import Callable, Collection, Iterable, Mapping
from functools import lru_cache
from pathlib import PurePath
from typing import Any
from weakref import WeakValueDictionary

import numpy as np
from PIL import Image, ImageOps

from trl_agents.episodes import EncodedImage, Images, Messages

# Every frame is hashed, sent between processes and saved, and a processor would scale a larger one down anyway.
MOST_PIXELS = 4096 * 4096
MOST_IMAGES = 64
MARK = re.compile(r"(<image:[0-9a-f]{16}>)")
TASK_COLUMNS = ("image", "images")
_KINDS = "a PIL image, or a uint8 array of the shape (height, width) or (height, width, 1, 3 or 4)"
_IMAGE_ADDRESS = re.compile(r"^https?://|\.(png|jpe?g|webp|gif|bmp|tiff?)$", re.IGNORECASE)
_FORMATS = ("PNG", "JPEG", "WEBP", "GIF", "BMP")
# Caches live images by id, so that a repeated frame is encoded once and its bytes are shared.
_in_use = WeakValueDictionary[str, EncodedImage]()


def read_image(value: Any) -> EncodedImage:
    """Read a PIL image, a uint8 array, a file's bytes or a data URL. Nothing is fetched, and no path is opened."""
    if isinstance(value, EncodedImage):
        return value
    if isinstance(value, Mapping):
        # This is how a Dataset stores an image.
        return read_image(value.get("bytes") or value.get("path"))
    if isinstance(value, str | bytes):
        return _from_file(value)
    return _encoded(_as_pil(value))


def read_images(values: Any) -> Images:
    if not isinstance(values, list | tuple):
        raise ValueError(f"they are a {type(values).__name__}. Use a list, as in `images=[frame]`.")
    if len(values) > MOST_IMAGES:
        raise ValueError(f"there are {len(values):,} images, and the limit is {MOST_IMAGES}.")
    return tuple(map(read_image, values))


def is_image(value: Any) -> bool:
    """Return whether an arbitrary value, such as a tool's result, is an image. A 2-D array does not count."""
    if isinstance(value, np.ndarray):
        return value.dtype == np.uint8 and value.ndim == 3 and value.shape[-1] in (1, 3, 4)
    if isinstance(value, Mapping):
        return value.keys() == {"bytes", "path"}
    return isinstance(value, Image.Image | EncodedImage)


def task_images(task: Mapping[str, Any]) -> Images:
    """Return the images in a task's `image` or `images` column. Other values, such as a Docker image, are ignored."""
    for column in reversed(TASK_COLUMNS):
        value = task.get(column)
        values = value if isinstance(value, list | tuple) else [value]
        if any(is_image(one) or _is_image_data(one) for one in values):
            try:
                return read_images(values)
            except ValueError as error:
                raise ValueError(f"the column `{column}`: {error}") from None
    return ()


def is_only_text(task: Mapping[str, Any]) -> bool:
    """Return whether a task is a text `prompt` without images. If its image is None, other rows may have one."""
    has_images = task_images(task) or any(column in task and not task[column] for column in TASK_COLUMNS)
    return isinstance(task.get("prompt"), str) and not has_images


def refuse_unread_images(task: Mapping[str, Any], used_columns: Collection[str]) -> None:
    """For a task without `task_images`, raise if an image column seems to hold pictures in another form."""
    for column in set(TASK_COLUMNS).difference(used_columns):
        value = task.get(column)
        first = value[0] if isinstance(value, list | tuple) and value else value
        is_an_address = isinstance(first, str | PurePath) and _IMAGE_ADDRESS.search(str(first))
        if is_an_address or (first and isinstance(first, list)):
            raise ValueError(
                f"the column `{column}` holds {'paths or URLs' if is_an_address else 'lists of numbers'}, which the "
                f'model would not see. Use PIL images, as from `dataset.cast_column("{column}", datasets.Image())`. '
                "If the model is not meant to see them, rename the column."
            )


def _is_image_data(value: Any) -> bool:
    is_an_array = getattr(value, "ndim", 0) > 1
    return is_an_array or isinstance(value, bytes) or (isinstance(value, str) and value.startswith("data:image/"))


def as_text(value: Any) -> str:
    """A JSON `default` for hashing: `str`, but a PIL image becomes its mark, since its `str` has a memory address."""
    return EncodedImage(_id_of(_in_rgb(value))).mark if isinstance(value, Image.Image) else str(value)


def json_form(value: Any) -> str:
    """A JSON `default` for storing and sending: `str`, but an image becomes a data URL."""
    return data_url(read_image(value).data) if isinstance(value, Image.Image | EncodedImage) else str(value)


def to_pil(image: EncodedImage) -> Image.Image:
    return _in_rgb(Image.open(io.BytesIO(image.data), formats=_FORMATS))


def data_url(data: bytes) -> str:
    kind = "png" if data.startswith(b"\x89PNG") else "jpeg"
    return f"data:image/{kind};base64,{base64.b64encode(data).decode()}"


def images_in(messages: Messages) -> Images:
    """Return the distinct images in the messages. Messages that were read from JSON hold them as data URLs."""
    return tuple(dict.fromkeys(read_image(one) for message in messages for one in message.get("images") or ()))


def with_images(message: Mapping[str, Any], images: Iterable[EncodedImage]) -> dict[str, Any]:
    """Return the message with `images` set to those of its own and the given images that its content mentions."""
    result = {key: value for key, value in message.items() if key != "images"}
    named = [image for image in dict.fromkeys([*images_in([message]), *images]) if image.mark in message["content"]]
    return result | {"images": tuple(named)} if named else result


def in_blocks(message: Mapping[str, Any], block_of: Callable[[EncodedImage], Any]) -> dict[str, Any]:
    """Return the message with its content split into text and image blocks, if it has images."""
    known = {image.mark: image for image in images_in([message])}
    result = {key: value for key, value in message.items() if key != "images"}
    if known:
        pieces = filter(None, re.split(f"({'|'.join(known)})", message["content"]))
        result["content"] = [block_of(known[one]) if one in known else {"type": "text", "text": one} for one in pieces]
    return result


def openai_block(image: EncodedImage) -> dict[str, Any]:
    return {"type": "image_url", "image_url": {"url": data_url(image.data)}}


def trl_block(image: EncodedImage) -> dict[str, Any]:
    return {"type": "image", "image": to_pil(image)}


@lru_cache(maxsize=64)
def _from_file(data: str | bytes) -> EncodedImage:
    """Decode a file's bytes or a data URL. This is cached, since an agent resends earlier images with each call."""
    if isinstance(data, str) and not (data.startswith("data:") and ";base64," in data[:100]):
        raise ValueError(
            "an image is given as a URL or a path, which is never fetched or opened. Give the image itself, or a "
            "base64 `data:` URL. A Dataset loads the files after `cast_column(NAME, datasets.Image())`."
        )
    try:
        content = base64.b64decode(data.partition(",")[2]) if isinstance(data, str) else data
        image = Image.open(io.BytesIO(content), formats=_FORMATS)
    except Image.DecompressionBombError:
        raise ValueError(f"an image has far more than {MOST_PIXELS:,} pixels, which is the limit.") from None
    except (OSError, ValueError):
        raise ValueError(f"an image's data is none of {', '.join(_FORMATS)}.") from None
    return _encoded(image, content if image.format in ("PNG", "JPEG") else b"")


def _as_pil(value: Any) -> Image.Image:
    if isinstance(value, Image.Image):
        return value
    if not hasattr(value, "__array__"):
        raise ValueError(f"an image is a {type(value).__name__}, but must be {_KINDS}.")
    array = np.asarray(value)
    if not (is_image(array) or (array.ndim == 2 and array.dtype == np.uint8)):
        raise ValueError(f"an image is a {array.dtype} array of the shape {array.shape}, but must be {_KINDS}.")
    return Image.fromarray(array[..., 0] if array.shape[2:] == (1,) else array)


def _encoded(image: Image.Image, data: bytes = b"") -> EncodedImage:
    if not 0 < image.width * image.height <= MOST_PIXELS:
        raise ValueError(
            f"an image has {image.width} x {image.height} pixels, and the limits are 1 and {MOST_PIXELS:,} "
            "(4096 x 4096). Resize it."
        )
    try:
        pixels = _in_rgb(image)
    except (OSError, SyntaxError) as error:
        raise ValueError(f"an image is damaged ({error}).") from None
    identity = _id_of(pixels)
    known = _in_use.get(identity)
    if known:
        return known
    if not data:
        file = io.BytesIO()
        pixels.save(file, "PNG", compress_level=3)
        data = file.getvalue()
    return _in_use.setdefault(identity, EncodedImage(identity, pixels.size, data))


def _in_rgb(image: Image.Image) -> Image.Image:
    """Convert to upright RGB. Transparent pixels become white, as in transformers' processors."""
    if image.mode in ("I", "F"):
        raise ValueError(f"an image has the mode {image.mode!r}, whose range is unknown. Convert it to 8 bits.")
    if image.getexif():
        image = ImageOps.exif_transpose(image)
    if image.mode.startswith("I;16"):
        # Pillow's own conversion would clip it to white.
        image = Image.fromarray((np.asarray(image) >> 8).astype(np.uint8))
    if not image.has_transparency_data:
        return image.convert("RGB")
    return Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA")).convert("RGB")


def _id_of(pixels: Image.Image) -> str:
    return hashlib.sha256(str(pixels.size).encode() + pixels.tobytes()).hexdigest()[:16]

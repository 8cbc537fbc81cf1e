"""Uses a model's processor to turn an image into prompt tokens and into the vision tower's inputs."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from PIL import Image
from torch import Tensor

from trl_agents.episodes import ImageToken, TokenIds, image_tokens, plain_ids

_TEXT_INPUTS = ("input_ids", "attention_mask", "token_type_ids", "mm_token_type_ids")


@dataclass(frozen=True)
class Expansion:
    """The text and tokens that the processor substitutes for the chat template's image token, for one image size.

    Attributes:
        count: How many of the `ids` are placeholders, which get the vision tower's features.
        grid: The image's `image_grid_thw`, if the model has one.
    """

    text: str
    ids: TokenIds
    count: int
    grid: Tensor | None


class ImageProcessing:
    """Wraps a processor that takes images.

    Attributes:
        token: The text that the chat template writes for an image.
        placeholder: The id of the tokens that get the features.
        reserved: The ids of `token` and `placeholder`.
    """

    def __init__(self, processor: Any) -> None:
        self.processor = processor
        self._tokenizer = processor.tokenizer
        self.token = str(processor.image_token)
        own_id = getattr(self._tokenizer, "image_token_id", None)
        self.placeholder: int = own_id or self._tokenizer.convert_tokens_to_ids(self.token)
        self.reserved = {self.placeholder, *self._encode(self.token)}
        self._expansions: dict[tuple[int, int], Expansion] = {}

    @classmethod
    def of(cls, processing_class: Any) -> "ImageProcessing | None":
        """Wrap `processing_class` if it takes images, and return None for a tokenizer."""
        takes_images = hasattr(processing_class, "image_processor") and hasattr(processing_class, "image_token")
        return cls(processing_class) if takes_images else None

    def expansion(self, size: tuple[int, int]) -> Expansion:
        if size not in self._expansions:
            output = self._process([Image.new("RGB", size)])
            ids = tuple(output["input_ids"][0].tolist())
            text = self._tokenizer.decode(ids, clean_up_tokenization_spaces=False)
            self._expansions[size] = Expansion(text, ids, ids.count(self.placeholder), output.get("image_grid_thw"))
        return self._expansions[size]

    def tower_inputs(self, images: Sequence[Image.Image]) -> dict[str, Any]:
        return {name: value for name, value in self._process(images).items() if name not in _TEXT_INPUTS}

    def unexpanded(self, prompt: TokenIds) -> list[int]:
        """Return the prompt with one token per image, for an engine that expands the images itself."""
        ids = plain_ids(prompt)
        places = [place for place, token in enumerate(prompt) if isinstance(token, ImageToken)]
        for token in reversed(image_tokens(prompt)):
            expansion = self.expansion(token.image.size)
            # Gemma's newlines around an image merge into one token with any adjacent newlines in the text.
            core = self._encode(expansion.text.strip())
            before, _, after = expansion.text.partition(expansion.text.strip())
            start = places[-token.count] - core.index(self.placeholder)
            end = start + len(core)
            del places[-token.count :]
            first = max(start - len(self._encode(before)), 0)
            last = end + len(self._encode(after))
            ids[first:last] = [
                *self._encode(self._tokenizer.decode(ids[first:start]).removesuffix(before)),
                *self._encode(self.token),
                *self._encode(self._tokenizer.decode(ids[end:last]).removeprefix(after)),
            ]
        return ids

    def _encode(self, text: str) -> list[int]:
        return self._tokenizer.encode(text, add_special_tokens=False)

    def _process(self, images: Sequence[Image.Image]) -> Any:
        text = " ".join([self.token] * len(images))
        try:
            return self.processor(text=[text], images=[list(images)], add_special_tokens=False, return_tensors="pt")
        except ValueError as error:
            sizes = ", ".join(f"{image.width} x {image.height}" for image in images)
            raise ValueError(f"The model's processor refuses an image of {sizes} pixels: {error}") from error

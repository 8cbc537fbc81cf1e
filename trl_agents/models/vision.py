"""Passes images to a model: the vision tower's features, cached while it is frozen, and the images' positions."""

import inspect
from collections import OrderedDict
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from itertools import chain, groupby
from typing import Any
from weakref import WeakKeyDictionary

import numpy as np
import torch
from numpy.typing import NDArray
from PIL import Image
from torch import Tensor, nn
from torch.utils._pytree import tree_leaves, tree_map_only

from trl_agents._utils.hardware import is_sharded
from trl_agents._utils.images import to_pil
from trl_agents._utils.ranks import gather
from trl_agents.episodes import ImageToken
from trl_agents.models.freezing import tower_parameters
from trl_agents.models.head import transformers_model
from trl_agents.models.image_processing import ImageProcessing

# The size of the LRU cache of image features, which is in host memory.
CACHE_BYTES = 4e9
# The outputs of `get_image_features` that a model uses. The tower's hidden states are far larger, and are dropped.
_FEATURES = ("pooler_output", "deepstack_features")
_TYPE_KEYWORDS = ("mm_token_type_ids", "token_type_ids")
_DUMMY_SIZE = (64, 64)


class Vision:
    """One model's image handling. The reference model has the same tower and shares this object.

    Attributes:
        is_trained: Whether the tower is trained, in which case its features are not cached.
        has_rope_rows: Whether position ids have three rows, as with Qwen-VL's M-RoPE.
        attends_both_ways: Whether the tokens of an image attend to each other, as in Gemma 3.
        allows_tree: Whether a prefix tree can reproduce the model's attention mask for images.
    """

    def __init__(self, model: Any, processing: ImageProcessing) -> None:
        self.processing = processing
        self.is_trained = False
        self._is_collective = False
        keywords = inspect.signature(model.base_model.forward).parameters
        self._takes_features = "mm_encoder_outputs" in keywords
        self.has_rope_rows = hasattr(model.base_model, "get_rope_index")
        self._type_keyword = None if self.has_rope_rows else next(filter(keywords.get, _TYPE_KEYWORDS), None)
        self.attends_both_ways = model.config.model_type == "gemma3"
        self.allows_tree = self.attends_both_ways or self._type_keyword is None
        self._features: OrderedDict[str, Any] = OrderedDict()
        self._bytes = 0
        self._version = _version_of(model)
        self._offsets: dict[tuple[int, int], NDArray] = {}

    def follow_weights(self, model: nn.Module) -> None:
        """Clear the feature cache if the tower is being trained or its weights have been modified."""
        version = _version_of(model)
        if self.is_trained or version != self._version:
            self._features.clear()
            self._bytes = 0
        self._version = version

    def positions(self, model: nn.Module, tokens: Sequence[int], start: int = 0) -> NDArray:
        """Return M-RoPE positions as [3, tokens]. Later tokens continue from the maximum of the last column."""
        parts = []
        for token, run in groupby(tokens, lambda one: one if isinstance(one, ImageToken) else None):
            count = len(list(run))
            if isinstance(token, ImageToken):
                offsets = self._offsets_of(model, token)
            else:
                offsets = np.tile(range(count), (3, 1))
            parts.append(start + offsets)
            start = int(parts[-1].max()) + 1
        return np.concatenate(parts, axis=1)

    def padded_inputs(self, model: nn.Module, rows: Sequence[Sequence[int]], ids: Tensor) -> dict[str, Tensor]:
        """Return the extra model inputs that images need in a left-padded batch."""
        if not self.has_rope_rows:
            return {self._type_keyword: (ids < 0).long()} if self._type_keyword else {}
        padded = [np.pad(self.positions(model, row), ((0, 0), (ids.shape[1] - len(row), 0))) for row in rows]
        return {"position_ids": torch.from_numpy(np.stack(padded, axis=1)).to(ids.device)}

    def forward(self, model: nn.Module, images: Sequence[ImageToken], input_ids: Tensor, **inputs: Any) -> Any:
        """Call the model on ids that have these images, in this order.

        The tower runs inside that call, which is where mixed precision, DDP and ZeRO-3 expect it.
        """
        inner = transformers_model(model).base_model
        if not self._takes_features:
            if images:
                raise ValueError(f"{type(inner).__name__} takes no image features, so it can be given only text.")
            return model(input_ids=input_ids, **inputs)
        placeholder = self.processing.placeholder
        # The model may have sampled a placeholder. That is an ordinary token, and must get no features.
        sampled = input_ids == placeholder
        dummies: list[Tensor] = []

        def add_features(_: nn.Module, args: tuple, kwargs: dict[str, Any]) -> tuple[tuple, dict[str, Any]]:
            if not self.is_trained:
                features = self._frozen_features(inner, images, input_ids.device)
            else:
                features = self._run_tower(inner, images, input_ids.device)
                if not images:
                    dummies.extend(tree_leaves(list(features.values())))
            if not images:
                return args, kwargs
            return args, kwargs | {"mm_encoder_outputs": {"image": features}}

        def restore_sampled(_: nn.Module, args: tuple) -> tuple:
            return (args[0].masked_fill(sampled, placeholder),) if args[0].shape == sampled.shape else args

        def add_dummies(_: nn.Module, __: tuple, embeddings: Tensor) -> Tensor:
            return embeddings + sum(0 * dummy.sum() for dummy in dummies) if dummies else embeddings

        with ExitStack() as hooks:
            hooks.enter_context(inner.register_forward_pre_hook(add_features, with_kwargs=True))
            hooks.enter_context(inner.get_input_embeddings().register_forward_pre_hook(restore_sampled))
            hooks.enter_context(inner.get_input_embeddings().register_forward_hook(add_dummies))
            # Sampled placeholders are hidden behind another id until `restore_sampled` puts them back.
            other_id = 1 if placeholder == 0 else 0
            ids = input_ids.masked_fill(sampled, other_id).masked_fill(input_ids < 0, placeholder)
            return model(input_ids=ids, **inputs)

    def runs_without_images(self, model: nn.Module) -> bool:
        """Return whether a pass without images must still go through `forward`, to stay in sync with other ranks."""
        return self._is_collective and (self.is_trained or is_sharded(model))

    def _frozen_features(self, inner: Any, images: Sequence[ImageToken], device: torch.device) -> Any:
        distinct = {token.image.id: token for token in images}
        missing = [token for identity, token in distinct.items() if identity not in self._features]
        # ZeRO-3 gathers the tower's weights for each call, so every rank has to make the same number of calls.
        calls = max(gather(len(missing))) if self.runs_without_images(inner) else len(missing)
        with torch.no_grad():
            for token in missing:
                features = self._run_tower(inner, [token], device)
                self._features[token.image.id] = _mapped(features, Tensor.cpu)
                self._bytes += _size(features)
            for _ in range(calls - len(missing)):
                self._run_tower(inner, (), device)
        outputs = [self._features[token.image.id] for token in images]
        for identity in distinct:
            self._features.move_to_end(identity)
        while self._bytes > CACHE_BYTES:
            self._bytes -= _size(self._features.popitem(last=False)[1])
        return _mapped(_joined(outputs), lambda tensor: tensor.to(device)) if outputs else None

    def _run_tower(self, inner: Any, images: Sequence[ImageToken], device: torch.device) -> Any:
        """Return the tower's features for the images, or for a dummy image if there are none."""
        pixels = [to_pil(token.image) for token in images] or [Image.new("RGB", _DUMMY_SIZE, "white")]
        inputs = tree_map_only(Tensor, lambda tensor: tensor.to(device), self.processing.tower_inputs(pixels))
        output = inner.get_image_features(**inputs, return_dict=True)
        return type(output)(**{name: output[name] for name in _FEATURES if name in output})

    def _offsets_of(self, model: nn.Module, token: ImageToken) -> NDArray:
        size = token.image.size
        if size not in self._offsets:
            ids = torch.full((1, token.count), token.placeholder)
            grid = self.processing.expansion(size).grid
            rope_index = transformers_model(model).base_model.get_rope_index
            positions, _ = rope_index(ids, mm_token_type_ids=torch.ones_like(ids), image_grid_thw=grid)
            self._offsets[size] = positions[-3:, 0].numpy()
        return self._offsets[size]


_visions = WeakKeyDictionary[nn.Module, Vision]()


def attach_processor(model: nn.Module, processing_class: Any, reference: nn.Module | None = None) -> Vision | None:
    """Make the model and its `reference` take images through this processor. A tokenizer has no effect."""
    model = transformers_model(model)
    processing = ImageProcessing.of(processing_class)
    earlier = _visions.get(model)
    if processing is None or not hasattr(model.base_model, "get_image_features"):
        return earlier
    if not (earlier and earlier.processing.processor is processing_class):
        _visions[model] = Vision(model, processing)
        _visions[model].is_trained = bool(earlier and earlier.is_trained)
    if reference is not None:
        _visions[transformers_model(reference)] = _visions[model]
    return _visions[model]


def vision_of(model: nn.Module) -> Vision | None:
    return _visions.get(transformers_model(model)) if _visions else None


def vision_for_images(model: nn.Module) -> Vision:
    vision = vision_of(model)
    if vision is None:
        name = type(transformers_model(model)).__name__
        raise ValueError(f"A prompt has an image, but {name} reads only text. Use a vision-language model.")
    return vision


@contextmanager
def on_all_ranks(model: nn.Module) -> Iterator[None]:
    """Mark the enclosed passes as collective, since one rank may have images while another has none."""
    vision = vision_of(model)
    if vision:
        vision._is_collective = True
    try:
        yield
    finally:
        if vision:
            vision._is_collective = False


def _version_of(model: nn.Module) -> int:
    """Return a number that changes when the tower's weights are modified in place, from PyTorch's version counters."""
    return sum(parameter._version for parameter in tower_parameters(transformers_model(model)))


def _joined(outputs: Sequence[Any]) -> Any:
    """Concatenate the tower's outputs for single images into the output for a batch."""

    def join(parts: Sequence[Any]) -> Any:
        return torch.cat(list(parts)) if isinstance(parts[0], Tensor) else list(chain(*parts))

    fields = {"pooler_output": join([one.pooler_output for one in outputs])}
    if "deepstack_features" in outputs[0]:
        layers = zip(*(one.deepstack_features for one in outputs), strict=True)
        fields["deepstack_features"] = list(map(join, layers))
    return type(outputs[0])(**fields)


def _mapped(output: Any, function: Any) -> Any:
    return type(output)(**tree_map_only(Tensor, function, dict(output)))


def _size(output: Any) -> int:
    return sum(tensor.nbytes for tensor in tree_leaves(dict(output)))

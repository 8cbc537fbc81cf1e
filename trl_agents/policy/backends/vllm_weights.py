"""The trained policy's weights as vLLM takes them: under the base model's names, with LoRA merged in, in its dtype."""

from collections.abc import Iterator

import torch
from accelerate import Accelerator
from peft import PeftModel
from peft.tuners.lora import LoraLayer, ParamWrapper
from peft.utils.integrations import dequantize_bnb_weight
from torch import Tensor, nn
from trl.distributed import DistributedBackend
from trl.generation.vllm_generation import _merge_lora

from trl_agents._utils.hashing import derive_seed

# Rounding takes several temporary copies, which for a whole embedding would be gigabytes.
_ROUNDING_CHUNK_SIZE = 2**24


def weights_for_vllm(
    model: nn.Module, accelerator: Accelerator, dtype: torch.dtype, autocast: torch.dtype | None
) -> Iterator[tuple[str, Tensor]]:
    """Yield each weight with its name. Under ZeRO-3 they are gathered one at a time, so all ranks must iterate.

    Args:
        dtype: The dtype of vLLM's weights.
        autocast: The dtype of mixed precision, if the policy computes in one.
    """
    distributed = DistributedBackend(accelerator)
    adapters = {_adapted_weight(layer): layer for layer in model.modules() if isinstance(layer, LoraLayer)}
    for name, parameter in _base_parameters(model):
        adapter = adapters.get(parameter)
        with distributed.gather_params(list(adapter.parameters()) if adapter else [parameter]):
            weight = dequantize_bnb_weight(parameter) if hasattr(parameter, "quant_state") else parameter.data
            if autocast and weight.ndim > 1:
                # The policy's matrix products use the autocast weight, not the float32 master weight.
                weight = weight.to(autocast)
            if adapter:
                weight = _merge_lora(adapter, weight.float())
            # The seed is the same on all ranks and in every run, so equal weights always give vLLM equal weights.
            yield name, round_stochastically(weight.to(accelerator.device), dtype, derive_seed(name))


def round_stochastically(exact: Tensor, dtype: torch.dtype, seed: int) -> Tensor:
    """Round each number to one of its two neighbours in `dtype`, at random and without bias.

    A base weight is a bf16 number, and hundreds of updates move it by less than half the way to the next. Rounding to
    the nearest would take that change away.
    """
    if torch.finfo(exact.dtype).eps >= torch.finfo(dtype).eps:
        return exact.to(dtype)
    generator = torch.Generator(exact.device).manual_seed(seed)
    rounded = exact.flatten().to(dtype)
    for wanted, nearest in zip(
        exact.flatten().split(_ROUNDING_CHUNK_SIZE), rounded.split(_ROUNDING_CHUNK_SIZE), strict=True
    ):
        error = wanted - nearest
        neighbour = nearest.nextafter(torch.full_like(nearest, torch.inf).copysign(error.to(dtype)))
        draws = torch.rand(error.shape, generator=generator, device=exact.device)
        nearest.copy_(neighbour.where(draws < error / (neighbour - nearest), nearest))
    return rounded.view(exact.shape)


def _adapted_weight(layer: LoraLayer) -> Tensor:
    return layer.get_param() if isinstance(layer, ParamWrapper) else layer.get_base_layer().weight


def _base_parameters(model: nn.Module) -> Iterator[tuple[str, nn.Parameter]]:
    """Yield the parameters under their names without PEFT. For `modules_to_save`, yield the active adapter's copy."""
    if not isinstance(model, PeftModel):
        yield from model.named_parameters()
        return
    for name, parameter in model.get_base_model().named_parameters():
        plain = name.replace(".base_layer", "").replace(f".modules_to_save.{model.active_adapter}.", ".")
        if not any(part in plain for part in ("lora_", ".original_module.", ".modules_to_save.")):
            yield plain, parameter

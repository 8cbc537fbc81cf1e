"""A second device without a GPU. Its tensors compute on the CPU, and obey CUDA's rules on mixing devices.

Importing this registers the device for good, so do that in a process of its own.
"""

import os
from contextlib import contextmanager, nullcontext
from unittest.mock import patch

import torch
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode, return_and_correct_aliasing
from torch.utils._pytree import tree_leaves, tree_map_only
from torch.utils.backend_registration import _DummyBackendModule, _setup_privateuseone_for_python_backend
from transformers import TrainingArguments

aten = torch.ops.aten
# These take their indices from the CPU too.
INDEXING = {aten.index.Tensor, aten.index_put_.default, aten.index_put.default, aten._index_put_impl_.default}


class Backend(_DummyBackendModule):
    """What `torch.cuda` is for a GPU."""

    get_amp_supported_dtype = staticmethod(lambda: [torch.bfloat16, torch.float16])
    get_rng_state = staticmethod(lambda *_: torch.get_rng_state())
    device = staticmethod(lambda *_: nullcontext())
    set_rng_state = set_device = synchronize = empty_cache = staticmethod(lambda *_: None)


_setup_privateuseone_for_python_backend("sim", Backend())
DEVICE = torch.device("sim", 0)


class DeviceTensor(torch.Tensor):
    __torch_function__ = torch._C._disabled_torch_function_impl

    def __new__(cls, on_cpu):
        tensor = torch.Tensor._make_wrapper_subclass(
            cls, on_cpu.shape, on_cpu.stride(), on_cpu.storage_offset(), dtype=on_cpu.dtype, device=DEVICE
        )
        tensor.on_cpu = on_cpu
        return tensor

    @classmethod
    def __torch_dispatch__(cls, function, types, args=(), kwargs=None):
        return compute(function, args, kwargs or {})

    def __repr__(self):
        return f"DeviceTensor({self.on_cpu})"

    def __deepcopy__(self, memo):
        twin = DeviceTensor(self.on_cpu.clone()).requires_grad_(self.requires_grad)
        vars(twin).update({name: value for name, value in vars(self).items() if name != "on_cpu"})
        memo[id(self)] = twin
        return twin

    def tolist(self):
        return self.cpu().tolist()

    def as_subclass(self, cls):
        """For `TreeMask`, which has no values of its own."""
        return self.on_cpu.as_subclass(cls)


def is_on_device(value):
    return isinstance(value, DeviceTensor)


def check_devices(function, args, kwargs):
    """A CPU tensor may meet one of the device only as a scalar, as an index, or in a copy."""
    if function is aten.copy_.default:
        return
    operands = [args[0], *args[2:3]] if function in INDEXING and is_on_device(args[0]) else tree_leaves((args, kwargs))
    if any(torch.is_tensor(one) and one.ndim and not is_on_device(one) for one in operands):
        raise RuntimeError(f"Expected all tensors to be on the same device, in {function}")


def compute(function, args, kwargs):
    reads_device = any(map(is_on_device, tree_leaves((args, kwargs))))
    target = kwargs.get("device")
    writes_device = target.type == DEVICE.type if target else reads_device
    if not (reads_device or writes_device):
        return function(*args, **kwargs)
    if reads_device:
        check_devices(function, args, kwargs)
    cpu_args, cpu_kwargs = tree_map_only(DeviceTensor, lambda tensor: tensor.on_cpu, (args, kwargs))
    if target:
        cpu_kwargs["device"] = torch.device("cpu")
    result = function(*cpu_args, **cpu_kwargs)
    if function is aten.copy_.default:
        return args[0]
    if not writes_device:
        return result
    return return_and_correct_aliasing(function, args, kwargs, tree_map_only(torch.Tensor, DeviceTensor, result))


class Factories(TorchDispatchMode):
    """Catches the operations that make a tensor on the device from none."""

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        return compute(function, args, kwargs or {})


class Literals(TorchFunctionMode):
    """Catches the functions that make a tensor from a list, which they do below Python's dispatch."""

    def __torch_function__(self, function, types, args=(), kwargs=None):
        kwargs = kwargs or {}
        if function is torch.Tensor.new_tensor and is_on_device(args[0]):
            return torch.tensor(args[1], dtype=kwargs.get("dtype", args[0].dtype)).to(DEVICE)
        if function in (torch.tensor, torch.as_tensor) and DEVICE.type in str(kwargs.get("device")):
            return function(*args, **kwargs | {"device": "cpu"}).to(DEVICE)
        if function is torch.Tensor.__getitem__ and is_on_device(args[0]):
            parts = args[1] if isinstance(args[1], tuple) else (args[1],)
            index = tuple(torch.tensor(part, dtype=torch.long) if isinstance(part, list) else part for part in parts)
            return function(args[0], index)
        return function(*args, **kwargs)


def device_of(args):
    # Reading this sets up the config's distributed state.
    args._setup_devices  # noqa: B018
    return DEVICE


@contextmanager
def training_on_it():
    """Trainers that are made in here put their models on the device."""
    torch.__future__.set_swap_module_params_on_conversion(True)
    with (
        patch.dict(os.environ, ACCELERATE_TORCH_DEVICE=str(DEVICE)),
        patch.object(TrainingArguments, "device", property(device_of)),
        patch.object(torch._C, "_accelerator_isAllocatorInitialized", lambda: False),
        patch.object(torch.accelerator, "synchronize", lambda *_: None),
        torch.autograd.set_multithreading_enabled(False),
        Literals(),
        Factories(),
    ):
        yield

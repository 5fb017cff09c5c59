"""A stand-in for a GPU: it computes on the CPU, refuses what CUDA would refuse, and counts what a GPU would wait for.

It finds tensors that were left on the wrong device. It says nothing of CUDA's kernels, their speed or NCCL. Importing
it changes torch for good, through private APIs, so it needs a process of its own.
"""

import sys
from collections import Counter
from typing import Any

import torch
from torch import Tensor
from torch.utils import backend_registration
from torch.utils._pytree import tree_leaves, tree_map

NAME, CPU, aten = "second", torch.device("cpu"), torch.ops.aten
backend_registration._DummyBackendModule.get_amp_supported_dtype = lambda _: [torch.bfloat16]  # type: ignore
backend_registration._setup_privateuseone_for_python_backend(NAME)
DEVICE = torch.device(NAME, 0)
BATCH_BYTES = 35_000_000_000  # half of what an 80 GB GPU has free beside the models

counts = Counter[str]()  # of operations, and of transfers that the host must wait for
TAKE_INDICES = (aten.index, aten.index_put, aten.index_put_, aten._index_put_impl_)  # which may be on the CPU
ANSWER_THE_HOST = (aten._local_scalar_dense, aten.nonzero, aten.equal, aten.masked_select)
device_generators: set[int] = set()


class Remote(Tensor):
    """A tensor that claims to be on DEVICE. Its numbers are in `local`."""

    local: Tensor
    __torch_function__ = torch._C._disabled_torch_function_impl  # type: ignore[assignment]

    def __new__(cls, local: Tensor) -> Remote:
        layout = local.shape, local.stride(), local.storage_offset()
        remote = cls._make_wrapper_subclass(cls, *layout, dtype=local.dtype, device=DEVICE)
        remote.local = local
        return remote

    @classmethod
    def __torch_dispatch__(cls, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore
        return compute(op, *args, **(kwargs or {}))

    def __setattr__(self, name: str, value: Any) -> None:
        super().__setattr__(name, value)
        if name == "data":
            self.local = value.local

    def tolist(self) -> Any:
        return self.cpu().tolist()

    def __reduce_ex__(self, protocol: Any) -> Any:
        return self.cpu().__reduce_ex__(protocol)


class Generator(torch.Generator):
    def __new__(cls, device: torch.device | str = "cpu") -> Generator:
        generator = super().__new__(cls)
        if torch.device(device).type == NAME:
            device_generators.add(generator._cdata)  # type: ignore[attr-defined]
        else:
            device_generators.discard(generator._cdata)  # type: ignore[attr-defined]
        return generator


def on_host(value: Any) -> bool:
    if isinstance(value, torch._C.Generator):
        return value._cdata not in device_generators  # type: ignore[attr-defined]
    return isinstance(value, Tensor) and value.is_cpu and value.ndim > 0


def waits(op: Any, args: Any, kwargs: Any) -> bool:
    """Whether CUDA would make the host wait. Raises if it would refuse."""
    if op is aten.copy_.default:
        non_blocking = args[2] if len(args) > 2 else kwargs.get("non_blocking")
        return args[0].is_cpu != args[1].is_cpu and not non_blocking
    indexing = op.overloadpacket in TAKE_INDICES
    if any(map(on_host, tree_leaves((args[0], args[2:]) if indexing else (args, kwargs)))):
        raise RuntimeError(f"{op} was given tensors or generators on both {DEVICE} and the CPU")
    if indexing:
        return any(index is not None and (index.is_cpu or index.dtype == torch.bool) for index in args[1])
    return op.overloadpacket in ANSWER_THE_HOST or kwargs.get("device") == CPU


def compute(op: Any, *args: Any, **kwargs: Any) -> Any:
    counts["operations"] += 1
    counts["transfers"] += waits(op, args, kwargs)
    inputs = {}

    def unwrap(value: Any) -> Any:
        if isinstance(value, Tensor):
            local = value.local if isinstance(value, Remote) else value
            inputs[id(local)] = value
            return local
        return CPU if isinstance(value, torch.device) else value

    def wrap(value: Any) -> Any:
        if not isinstance(value, Tensor):
            return value
        return inputs[id(value)] if id(value) in inputs else Remote(value)  # an in-place operation returns its input

    result = op(*tree_map(unwrap, args), **tree_map(unwrap, kwargs))
    if torch.Tag.inplace_view in op.tags:  # it changed the shape or the strides
        args[0].data = Remote(args[0].local)
    return result if kwargs.get("device") == CPU else tree_map(wrap, result)


def upload(source: Tensor, target: Remote, non_blocking: bool = False) -> Tensor:
    """torch.tensor(..., device=...) comes here."""
    return compute(aten.copy_.default, target, source, non_blocking)


def lstm_cell(inputs: Tensor, hidden: Tensor, cell: Tensor, input_bias: Tensor, hidden_bias: Tensor) -> Any:
    """What an LSTM calls on any device but the CPU."""
    gates = inputs + hidden + input_bias + hidden_bias
    write, keep, value, show = gates.chunk(4, 1)
    cell = keep.sigmoid() * cell + write.sigmoid() * value.tanh()
    return show.sigmoid() * cell.tanh(), cell, gates


def in_bfloat16(op: Any) -> Any:
    def cast_and_call(*args: Any, **kwargs: Any) -> Any:
        with torch.autocast(NAME, enabled=False):
            return op(*[arg.bfloat16() if isinstance(arg, Tensor) else arg for arg in args], **kwargs)

    return cast_and_call


def replace_everywhere(name: str, value: Any) -> None:
    """In each module so far imported that has a function of this name."""
    for module in list(sys.modules.values()):
        if callable(getattr(module, "__dict__", {}).get(name)):
            setattr(module, name, value)


def install() -> None:
    """Make the commands that have been imported choose this device."""
    replace_everywhere("find_device", lambda name: DEVICE)
    replace_everywhere("free_memory", lambda device: BATCH_BYTES)


torch.Generator = Generator  # type: ignore[misc, assignment]
fallbacks, kernels = torch.library.Library("_", "IMPL"), torch.library.Library("aten", "IMPL")
fallbacks.fallback(compute, "PrivateUse1")  # what makes a tensor from none, such as zeros
fallbacks.fallback(torch.library.fallthrough_kernel, "AutocastPrivateUse1")
kernels.impl("_copy_from", upload, "PrivateUse1")
kernels.impl("_thnn_fused_lstm_cell", lstm_cell, "CPU")
for product in ("linear", "conv1d", "conv2d", "scaled_dot_product_attention"):
    kernels.impl(product, in_bfloat16(getattr(aten, product)), "AutocastPrivateUse1")

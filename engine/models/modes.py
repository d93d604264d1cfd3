"""Scopes that set how a model runs and put everything back afterwards, also after an error."""

import contextlib
import copy
import functools
import itertools
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_leaves

from ..errors import SpoofError, reported_as

CPU = torch.device("cpu")
_HOOKING_LIBRARIES = ("torch.", "transformers.")


def resolve_device(device: str | torch.device | None) -> torch.device:
    try:
        chosen = torch.device(("cuda" if torch.cuda.is_available() else "cpu") if device is None else device)
    except (RuntimeError, TypeError) as error:
        raise SpoofError(f"device {device!r} is not known: use cpu, cuda or cuda:N") from error
    if chosen.type == "cpu":
        return CPU
    if chosen.type != "cuda":
        raise SpoofError(f"device {chosen} is not supported: use cpu, cuda or cuda:N")
    if (chosen.index or 0) >= torch.cuda.device_count():
        raise SpoofError(f"device {chosen} is absent: torch sees {torch.cuda.device_count()} CUDA devices")
    return torch.device("cuda", torch.cuda.current_device() if chosen.index is None else chosen.index)


def tensors_of(module: nn.Module) -> Iterator[Tensor]:
    return itertools.chain(module.parameters(), module.buffers())


def attribute_tensors(module: nn.Module) -> list[Tensor]:
    """Those kept as plain attributes, or in their lists and dicts. `Module.to` leaves them behind."""
    registered = set(map(id, tensors_of(module)))
    leaves = tree_leaves([vars(part) for part in module.modules()])
    return [leaf for leaf in leaves if isinstance(leaf, Tensor) and id(leaf) not in registered]


def own_hooks(module: nn.Module) -> list[Callable[..., Any]]:
    """The forward hooks that the user added, which may keep state in Python. The libraries' keep none."""
    tables = [nn.modules.module._global_forward_pre_hooks, nn.modules.module._global_forward_hooks]
    for part in module.modules():
        tables += [part._forward_pre_hooks, part._forward_hooks]
    hooks = [hook for table in tables for hook in table.values()]
    return [hook for hook in hooks if not getattr(hook, "__module__", "").startswith(_HOOKING_LIBRARIES)]


def shared_by_copies(module: nn.Module) -> dict[int, Any]:
    """A memo for `deepcopy`. What a hook records must reach the user's own object, unless that is part of the model."""
    recorders = [getattr(hook, "__self__", hook) for hook in own_hooks(module)]
    return {id(entry): entry for entry in recorders if not isinstance(entry, nn.Module)}


def is_scripted(model: object) -> bool:
    """Whether any part of it is TorchScript."""
    return isinstance(model, nn.Module) and any(isinstance(part, torch.jit.ScriptModule) for part in model.modules())


def converted(module: nn.Module, device: torch.device, dtype: torch.dtype | None, private: bool = False) -> nn.Module:
    """The module on that device and in that type, or with None in its own: itself if it already is, else a copy.

    A `private` copy shares the weights' memory, but they can be rebound without touching the original.
    """
    tensors = [*tensors_of(module), *attribute_tensors(module)]
    # An attribute in another type than the weights' is meant to be in it.
    weight_types = {tensor.dtype for tensor in tensors_of(module)} or {torch.float32}

    def wanted(tensor: Tensor) -> torch.dtype:
        return dtype if dtype and tensor.is_floating_point() and tensor.dtype in weight_types else tensor.dtype

    def fits(tensor: Tensor) -> bool:  # export cannot trace tensors made in inference mode
        return tensor.device == device and tensor.dtype == wanted(tensor) and not tensor.is_inference()

    if not private and all(map(fits, tensors)):
        return module
    replacements = shared_by_copies(module)
    for tensor in tensors:
        moved = tensor.detach().to(device, wanted(tensor), copy=tensor.is_inference())
        replacements[id(tensor)] = nn.Parameter(moved, False) if isinstance(tensor, nn.Parameter) else moved
    with reported_as(f"the model cannot be copied to {device} as {dtype}"):
        twin = copy.deepcopy(module, replacements).to(device, dtype)
    _set_mode(twin, training=False)
    return twin


def _set_mode(module: nn.Module, training: bool) -> None:
    try:
        module.train(training)  # a subclass may do more than set the flag
    except NotImplementedError:  # an exported module's mode is fixed in its graph
        for child in module.children():
            _set_mode(child, training)
        module.training = training


@contextlib.contextmanager
def evaluating(model: object) -> Iterator[None]:
    parts = model.modules() if isinstance(model, nn.Module) else ()
    modes = {part: part.training for part in parts if hasattr(part, "training")}  # a frozen one has none
    if not (isinstance(model, nn.Module) and any(modes.values())):
        yield
        return
    try:
        _set_mode(model, training=False)
        yield
    finally:
        _set_mode(model, modes.get(model, False))
        for part, training in modes.items():
            part.training = training


@contextlib.contextmanager
def isolated() -> Iterator[None]:
    """No gradients or inference mode, and the caller's random generators as they were."""
    devices = range(torch.cuda.device_count()) if torch.cuda.is_initialized() else ()
    with torch.inference_mode(False), torch.no_grad(), torch.random.fork_rng(devices):
        yield


@contextlib.contextmanager
def arithmetic(device: torch.device, tf32: bool = False) -> Iterator[None]:
    """IEEE fp32 or TF32, and no autocast. By default, cuDNN's convolutions would use TF32."""
    backends: Any = torch.backends
    switches = [backends.mkldnn.matmul, backends.mkldnn.conv, backends.cuda.matmul]
    switches += [backends.cudnn.conv, backends.cudnn.rnn]
    with contextlib.ExitStack() as restore:
        # torch.export unsets the switches, and an unset one inherits a wider choice of TF32.
        for wider in (backends, backends.cudnn):
            restore.callback(setattr, wider, "fp32_precision", wider.fp32_precision)
            wider.fp32_precision = "none"
        for switch in switches:
            restore.callback(setattr, switch, "fp32_precision", switch.fp32_precision)
        # torch keeps older flags beside these. Its compiler reads them, which raises if the two disagree.
        with contextlib.suppress(RuntimeError):
            restore.callback(torch.set_float32_matmul_precision, torch.get_float32_matmul_precision())
        torch.set_float32_matmul_precision("high" if tf32 else "highest")
        backends.mkldnn.conv.fp32_precision = "ieee"
        if device.type == "cuda":
            set_cudnn = functools.partial(setattr, backends.cudnn, "allow_tf32")
            with contextlib.suppress(RuntimeError):
                restore.callback(set_cudnn, backends.cudnn.allow_tf32)
            set_cudnn(tf32)
        # An exported graph would hide all that follows inside one operation, such as a nested `Classifier`'s layers.
        if torch.is_autocast_enabled(device.type) or not torch.compiler.is_exporting():
            restore.enter_context(torch.autocast(device.type, enabled=False))
        yield

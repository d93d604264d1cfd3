"""torch's rules for tensors on a GPU: where results go, what may be mixed, and what makes the host wait."""

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map_only

from .machine import card_named, card_of, machine, place, unwatched

CPU = torch.device("cpu")
READS_VALUES = {torch.Tag.data_dependent_output, torch.Tag.dynamic_output_shape}
INDEXING = ("index", "index_put", "index_put_", "_index_put_impl_")


def tensors_in(*trees):
    return [leaf for leaf in tree_leaves(trees) if isinstance(leaf, Tensor)]


class Calls(TorchFunctionMode):
    """Sees Python's calls, where devices are named."""

    def __torch_function__(self, function, types, arguments=(), keywords=None):
        keywords, name = keywords or {}, getattr(function, "__name__", "").split(".")[0]
        first = arguments[0] if arguments else None
        card = card_of(first)
        if name == "__get__" and card is not None:
            answers = {"device": torch.device("cuda", card), "is_cuda": True, "is_cpu": False}
            return answers.get(getattr(function.__self__, "__name__", ""), function(first))
        if name in ("to", "cpu", "cuda", "type_as") and isinstance(first, Tensor):
            return _move(name, *arguments, **keywords)
        if name == "pin_memory":
            return first
        if card is not None and name in ("numpy", "__array__"):
            raise TypeError(f"can't convert cuda:{card} device type tensor to numpy")
        if card is not None and name == "tolist":
            machine.wait(name)
        if card is not None and name == "__deepcopy__":
            with unwatched():
                copy = first.detach().clone()
            place(copy, card)
            return torch.nn.Parameter(copy, first.requires_grad) if isinstance(first, torch.nn.Parameter) else copy
        device = keywords.get("device")
        if device is None or name == "_parse_to" or torch.device(device).type == "meta":
            # What an operation makes for its own use lies beside its inputs.
            card = next((own for own in map(card_of, tensors_in(arguments, keywords)) if own is not None), None)
            device = None
        else:
            card, keywords = card_named(device), keywords | {"device": CPU}
            if card is not None and keywords.get("generator") is not None:
                raise RuntimeError("Expected a 'cuda' device type for generator but found 'cpu'")
        if name in ("tensor", "as_tensor", "new_tensor"):
            return _move("to", function(*arguments, **keywords), CPU if card is None else torch.device("cuda", card))
        with machine.having(destination=card, moving=device is not None):
            return function(*arguments, **keywords)


def _move(name, tensor, *arguments, copy=False, **keywords):
    named = [value for value in (*arguments, *keywords.values()) if isinstance(value, Tensor | torch.device | str)]
    if name in ("cpu", "cuda"):
        card = card_named(next(iter(arguments), name))
    elif not named:
        card = card_of(tensor)
    else:
        card = card_of(named[0]) if isinstance(named[0], Tensor) else card_named(named[0])
    kinds = [getattr(value, "dtype", value) for value in (*arguments, *keywords.values())]
    dtype = next((kind for kind in kinds if isinstance(kind, torch.dtype)), tensor.dtype)
    layout = keywords.get("memory_format") or torch.preserve_format
    crosses = card != card_of(tensor)
    if crosses and None in (card, card_of(tensor)):
        machine.wait("a copy between the host and a device")
    with machine.having(destination=card, moving=crosses):
        return tensor.to(dtype, copy=copy or crosses, memory_format=layout)


class Operations(TorchDispatchMode):
    """Sees each operation, those of a backward pass too."""

    def __torch_dispatch__(self, operation, types, arguments=(), keywords=None):
        with torch._C.DisableTorchFunction():
            return _perform(operation, arguments, keywords or {})


def _perform(operation, arguments, keywords):
    name, given = operation.overloadpacket.__name__, tensors_in(arguments, keywords)
    cards = {card_of(tensor) for tensor in given} - {None}
    if cards:
        _check(operation, name, arguments, given, cards)
    card = min(cards) if cards else None
    if machine.moving or not given:
        card = machine.destination
    if card is None or operation.is_view or torch.Tag.inplace_view in operation.tags:
        return operation(*arguments, **keywords)
    if machine.capture:  # a launch takes the host's numbers by value
        arguments = tree_map_only(Tensor, lambda part: part.clone() if card_of(part) is None else part, arguments)
    if operation._schema.is_mutable and machine.capture:
        machine.enqueue(card, lambda: operation(*arguments, **keywords))
        return keywords.get("out", arguments[0])
    output = operation(*arguments, **keywords)
    if operation._schema.is_mutable:
        return output
    made = [tensor for tensor in tensors_in(output) if card_of(tensor) is None]
    for tensor in made:
        place(tensor, card)
        if "empty" in name or machine.capture:  # nothing has been written there yet
            tensor.fill_(torch.nan if tensor.is_floating_point() else 0 if machine.capture else 1)
    if machine.capture and made and "empty" not in name:
        machine.counts["captured operations"] += 1
        machine.enqueue(card, lambda: torch._foreach_copy_(made, tensors_in(operation(*arguments, **keywords))))
    return output


def _check(operation, name, arguments, given, cards):
    on_host = [tensor for tensor in given if card_of(tensor) is None and tensor.ndim]
    writes_host = operation._schema.is_mutable and isinstance(arguments[0], Tensor) and card_of(arguments[0]) is None
    if name == "copy_":
        if card_of(arguments[0]) is None or card_of(arguments[1]) is None:
            machine.wait("a copy between the host and a device")
        return
    if name in INDEXING:
        indices = tensors_in(arguments[1])
        if any(index.dtype is torch.bool or card_of(index) is None for index in indices):
            machine.wait("an index that is a mask, or on the host")
        on_host = [tensor for tensor in on_host if not any(tensor is index for index in indices)]
    elif READS_VALUES & set(operation.tags):
        machine.wait(name)
    if len(cards) > 1 or on_host or writes_host:
        raise RuntimeError(f"Expected all tensors to be on the same device, in {operation}")

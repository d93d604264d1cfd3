"""A graph made ready for many passes: batch norms folded, and weights in the layout and type that are used."""

import torch
from torch import Tensor

from ..models.graph import CONVOLUTION, LINEAR, Graph, uses_in

_BATCH_NORM = "aten.batch_norm.default"


def folded(graph: Graph) -> Graph:
    """Each batch norm that alone reads a convolution becomes part of it. The given graph is unchanged."""
    steps, roles, tensors = list(graph.steps), dict(graph.roles), dict(graph.tensors)
    readers = uses_in(graph, "value")
    for number, (operation, arguments, _) in enumerate(graph.steps):
        made = arguments[0].get("value", 0) if operation == _BATCH_NORM else 0
        if not made or readers[made] != 1 or steps[made - 1][0] != CONVOLUTION:
            continue
        _, (source, weight, *rest), options = steps[made - 1]
        training, _, epsilon = arguments[5:8]
        named = [weight, *(rest[:1] or [None]), *arguments[1:5]]
        if training or options or any(part and "tensor" not in part for part in named):
            continue
        weight, bias, gain, shift, mean, variance = (part and tensors[part["tensor"]] for part in named)
        pair = torch.nn.utils.fuse_conv_bn_weights(weight, bias, mean, variance, epsilon, gain, shift)
        names = [f"folded{number}.weight", f"folded{number}.bias"]
        tensors |= {name: tensor.detach() for name, tensor in zip(names, pair, strict=True)}
        roles |= dict.fromkeys(names, "parameter")
        steps[made - 1] = [CONVOLUTION, [source, *({"tensor": name} for name in names), *rest[1:]], {}]
        steps[number] = ["operator.pos", arguments[:1], {}]  # keeps the values' numbers
    used = uses_in(Graph(steps, graph.output, roles, tensors), "tensor")
    roles = {name: role for name, role in roles.items() if name in used}
    return Graph(steps, graph.output, roles, {name: tensors[name] for name in roles})


def prepared(graph: Graph, dtype: torch.dtype) -> Graph:
    """With the weights of products already as autocast would make them, so that no pass converts them."""
    tensors, uses = dict(graph.tensors), uses_in(graph, "tensor")
    for operation, arguments, _ in graph.steps:
        for part in arguments[1:3] if operation in (CONVOLUTION, LINEAR) else ():
            if part and uses[part.get("tensor")] == 1:
                tensors[part["tensor"]] = _laid_out(tensors[part["tensor"]].to(dtype))
    # A channels-last map cannot always be viewed as the model's code expects.
    steps = [["aten.reshape.default" if name == "aten.view.default" else name, *rest] for name, *rest in graph.steps]
    return graph._replace(steps=steps, tensors=tensors)


def _laid_out(weight: Tensor) -> Tensor:
    return weight.contiguous(memory_format=torch.channels_last) if weight.ndim == 4 else weight

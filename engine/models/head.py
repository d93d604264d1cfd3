"""A classifier's last layer: finding it, reading what it is given, and replacing it."""

import contextlib
import copy
from typing import Any

import torch
from torch import Tensor, nn

from ..errors import SpoofError
from .classifier import Classifier
from .confidence import SIGMOID
from .modes import CPU, arithmetic, evaluating
from .network import Network


class Features(nn.Module):
    """Gives the input of the network's layer `head`, as one row an image."""

    def __init__(self, network: Network, head: str) -> None:
        super().__init__()
        self.network, self.head = network, head
        self.eval()

    def forward(self, images: Tensor) -> Tensor:
        seen: list[Tensor] = []
        with self.network.get_submodule(self.head).register_forward_pre_hook(lambda _, given: seen.append(given[0])):
            self.network(images)
        return seen[-1].flatten(1)


class Head:
    """The linear layer, or 1×1 convolution on a 1×1 map, whose output is the classifier's logits."""

    def __init__(self, classifier: Classifier) -> None:
        if not isinstance(classifier.model, nn.Module):
            raise SpoofError(f"retraining changes a layer, so it needs a torch module, which {classifier.name} is not")
        if classifier.activation == SIGMOID:
            raise SpoofError(f"retraining fits a softmax, but {classifier.name} scores each class with its own sigmoid")
        self.classifier = classifier
        with evaluating(classifier.model), arithmetic(CPU):
            self._network = classifier.network(CPU, private=True)
            noise = torch.rand((2, *classifier.input_shape), generator=torch.Generator().manual_seed(0), device=CPU)
            self._name = self._find(classifier.normalise(noise))
        layer: Any = self._network.get_submodule(self._name)
        self.weight: Tensor = layer.weight.detach().flatten(1)
        self.bias: Tensor = self.weight.new_zeros(len(self.weight)) if layer.bias is None else layer.bias.detach()

    def features(self) -> Classifier:
        """The model up to this layer, as a classifier, so that it can take any back end."""
        given = self.classifier
        numbers = [str(number) for number in range(self.weight.shape[1])]
        options: dict[str, Any] = {"outputs": "logits", "labels": numbers, "name": given.name}
        return Classifier(Features(self._network, self._name), given.input_shape, given.mean, given.std, **options)

    def replaced(self, weight: Tensor, bias: Tensor) -> nn.Module:
        """A copy of the model with these in the layer, which may have more classes."""
        network = copy.deepcopy(self._network)
        layer: Any = network.get_submodule(self._name)
        layer.weight = nn.Parameter(weight.view(-1, *layer.weight.shape[1:]).clone(), requires_grad=False)
        layer.bias = nn.Parameter(bias.clone(), requires_grad=False)
        setattr(layer, "out_features" if isinstance(layer, nn.Linear) else "out_channels", len(weight))
        assert isinstance(network.model, nn.Module)
        return network.model

    def _find(self, images: Tensor) -> str:
        calls: list[tuple[str, Tensor, Tensor]] = []
        with contextlib.ExitStack() as hooks:
            for name, part in self._network.named_modules():
                if type(part) in (nn.Linear, nn.Conv2d) and len(part.weight) == self.classifier.num_classes:

                    def note(_: object, given: tuple[Tensor], made: Tensor, name: str = name) -> None:
                        calls.append((name, given[0], made.clone()))

                    hooks.enter_context(part.register_forward_hook(note))
            truth = self._network(images).softmax(1)
        for name, given, made in reversed(calls):
            once = sum(other == name for other, _, _ in calls) == 1
            width = self._network.get_parameter(f"{name}.weight")[0].numel()
            fits = once and given.flatten(1).shape == (len(images), width) and made.numel() == truth.numel()
            if fits and torch.allclose(made.flatten(1).softmax(1), truth, rtol=1e-3, atol=1e-7):
                return name
        raise SpoofError(
            f"{self.classifier.name} cannot be retrained: its scores are not the output of one last linear layer "
            "with a row for each class"
        )

"""Reading and setting W_Q, W_K, W_V and W_O, in the same way for every module that has them."""

from typing import Literal, get_args

import torch
from torch import Tensor, nn

Projection = Literal["query", "key", "value", "output"]
_Term = Literal["weight", "bias"]


class Projections:
    """Each is whole or one head's, in the shapes of docs/modules.md.

    Getters return copies. Setters copy into the parameters, so an optimizer carries on. The getters
    are not called `weight` and `bias`, since code that walks a model takes those for tensors.
    """

    def get_weight(self, projection: Projection, head: int | None = None) -> Tensor:
        return torch.cat(self._parts(projection, "weight", head))

    def get_bias(self, projection: Projection, head: int | None = None) -> Tensor:
        return torch.cat(self._parts(projection, "bias", head))

    def weight_grad(self, projection: Projection, head: int | None = None) -> Tensor:
        return torch.cat(self._parts(projection, "weight", head, of_gradient=True))

    def bias_grad(self, projection: Projection, head: int | None = None) -> Tensor:
        return torch.cat(self._parts(projection, "bias", head, of_gradient=True))

    def set_weight(self, projection: Projection, weight: Tensor, head: int | None = None) -> None:
        _fill(self._parts(projection, "weight", head), weight)

    def set_bias(self, projection: Projection, bias: Tensor, head: int | None = None) -> None:
        _fill(self._parts(projection, "bias", head), bias)

    def _layers(self, projection: Projection) -> tuple[list[nn.Module], int]:
        """The layers which, stacked, are the projection; and the number of its heads."""
        raise NotImplementedError

    def _parts(
        self, projection: Projection, term: _Term, head: int | None, of_gradient: bool = False
    ) -> list[Tensor]:
        """Views of the parameters, or of their gradients."""
        if projection not in get_args(Projection):
            raise ValueError(f"the projections are {get_args(Projection)}, but got {projection!r}")
        name = f"the {term} of W_{projection[0].upper()}"
        layers, heads = self._layers(projection)
        parts = [_tensor_of(layer, term, of_gradient, name) for layer in layers]
        if head is None:
            return parts
        if projection == "output" and term == "bias":
            raise ValueError(f"{name} belongs to no head")
        if not 0 <= head < heads:
            raise IndexError(f"{name} has heads 0 to {heads - 1}, but head {head} was asked for")
        if len(parts) == heads:
            return [parts[head]]
        return [parts[0].chunk(heads, 1 if projection == "output" else 0)[head]]


def _tensor_of(layer: nn.Module, term: _Term, of_gradient: bool, name: str) -> Tensor:
    if getattr(layer, term, ...) is None:
        raise ValueError(f"this module does not have {name}")
    parameter = layer._parameters.get(term)
    if parameter is None:
        raise TypeError(f"{name} is no parameter of its layer: it is adapted, pruned or quantized")
    tensor = parameter.grad if of_gradient else parameter
    if tensor is None:
        raise RuntimeError(f"{name} has no gradient; read it between backward() and zero_grad()")
    return tensor.detach()


def _fill(parts: list[Tensor], values: Tensor) -> None:
    shape = [sum(map(len, parts)), *parts[0].shape[1:]]
    if list(values.shape) != shape or not values.is_floating_point():
        raise ValueError(
            f"the values must be floats of shape {shape}, but are {values.dtype} "
            f"{list(values.shape)}"
        )
    for part, rows in zip(parts, values.detach().clone().chunk(len(parts)), strict=True):
        part.copy_(rows)

"""How `torch.vmap` runs the passes of attention.

Its samples become more sequences of one call or, where an option of the heads alone differs
between them, more heads. With dropout, whose pattern counts both, each is a call of its own.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

# The dimensions that count a tensor's sequences and its heads, where it has them.
_Dimensions = tuple[int | None, int | None]
_BOTH: _Dimensions = (0, 1)
_DIMENSIONS: dict[str, _Dimensions] = {
    "sinks": (None, 0),
    "alibi": (None, 0),
    "relative_bias": (None, 0),
    "query_segments": (0, None),
    "key_mask": (0, None),
    "segments": (0, None),
    "seed": (None, None),
}
_BROADCAST = ("bias", "mask", "key_ranges")  # these may have size 1 along either
_TRAINABLE = ("q", "k", "v", "bias", "sinks", "relative_bias")


@dataclass
class _Argument:
    name: str  # a tangent has that of its input
    value: Any
    samples_at: int | None  # the dimension that counts vmap's samples
    wanted: bool  # each sample gets a gradient of its own, even from a shared tensor

    def dimension(self, along: int) -> int | None:
        return _DIMENSIONS.get(self.name, _BOTH)[along]

    def varies(self) -> bool:
        return self.wanted or self.samples_at is not None

    def samples(self, count: int) -> Tensor:
        x: Tensor = self.value
        return (
            x.expand(count, *x.shape) if self.samples_at is None else x.movedim(self.samples_at, 0)
        )

    def sample(self, index: int) -> Any:
        return self.value if self.samples_at is None else self.value.select(self.samples_at, index)

    def folded(self, count: int, along: int, size: int) -> Any:
        """All samples side by side along the sequences or the heads, of which q has `size`."""
        dim = self.dimension(along)
        if dim is None or not isinstance(self.value, Tensor):
            return self.value
        x = self.samples(count).movedim(0, dim)
        if self.name in _BROADCAST:
            if x.shape[dim + 1] == 1 and not self.varies():
                return self.value
            x = x.expand(*x.shape[: dim + 1], size, *x.shape[dim + 2 :])
        return x.flatten(dim, dim + 1)

    def unfolded(self, result: Tensor, count: int, along: int, size: int) -> Tensor:
        """The reverse, for a result that counts sequences and heads as this tensor does."""
        dim = self.dimension(along)
        assert dim is not None
        own = self.samples(count).shape[dim + 1]
        result = torch.unflatten(result, dim, (count, size if self.name in _BROADCAST else own))
        if result.shape[dim + 1] != own:
            result = result.sum(dim + 1, keepdim=True)
        return result.movedim(dim, 0)


def _run_for_all(
    run: Callable[..., Sequence[Tensor]], arguments: list[_Argument], count: int
) -> list[Tensor]:
    """The results, with the samples first."""
    q = arguments[0]
    has_dropout = any(each.name == "seed" and each.value is not None for each in arguments)
    for along in () if has_dropout else (0, 1):
        if all(each.dimension(along) is not None for each in arguments if each.varies()):
            size = q.samples(count).shape[along + 1]
            results = run(*(each.folded(count, along, size) for each in arguments))
            like = [each for each in arguments if each.wanted] or [q] * len(results)
            return [
                each.unfolded(result, count, along, size)
                for each, result in zip(like, results, strict=True)
            ]
    apart = [run(*(each.sample(index) for each in arguments)) for index in range(count)]
    return [torch.stack(results) for results in zip(*apart, strict=True)]


def _register(operator: Any, container: type[Sequence[Tensor]] | None) -> None:
    """`container` is what the operator gives its tensors in, if it gives several."""
    names = [argument.name.removesuffix("_dot") for argument in operator._schema.arguments]

    def run(*values: Any) -> Any:
        return operator(*values) if container else [operator(*values)]

    def rule(info: Any, in_dims: tuple[Any, ...], *values: Any) -> tuple[Any, int]:
        flags = values[-1] if names[-1] == "wanted" else [False] * len(_TRAINABLE)
        wanted = dict(zip(_TRAINABLE, flags, strict=True))
        arguments = [
            _Argument(
                name, value, dim if isinstance(value, Tensor) else None, wanted.get(name, False)
            )
            for name, value, dim in zip(names, values, in_dims, strict=True)
        ]
        results = _run_for_all(run, arguments, info.batch_size)
        return container(results) if container else results[0], 0  # type: ignore[call-arg]

    torch.library.register_vmap(operator, rule)


def register_vmap_rules() -> None:
    _register(torch.ops.headwise._attention_forward.default, tuple)
    _register(torch.ops.headwise._attention_backward.default, list)
    _register(torch.ops.headwise._attention_tangent.default, None)

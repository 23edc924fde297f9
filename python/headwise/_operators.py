"""Loads the C++ operators, and tells tracers their shapes and derivatives."""

from pathlib import Path
from typing import Any

import torch
from torch import Tensor

_FOLDER = Path(__file__).parent
_TRAINABLE = range(5)  # the places of q, k, v, bias and sinks among the arguments


def _load() -> None:
    built_for = (_FOLDER / "torch_version.txt").read_text().strip()
    if torch.__version__.partition("+")[0] != built_for:
        raise ImportError(
            f"headwise was built for torch {built_for}, but torch {torch.__version__} is "
            f"installed. Install torch=={built_for}, or build headwise again for this one: "
            "pip install --force-reinstall --no-deps --no-cache-dir <headwise's source>"
        )
    torch.ops.load_library(str(_FOLDER / "liboperators.so"))  # type: ignore[no-untyped-call]


def _forward_shape(q: Tensor, k: Tensor, v: Tensor | None = None, *_: Any) -> Tensor:
    return q.new_empty((*q.shape[:-1], k.shape[-2] if v is None else v.shape[-1]))


def _backward_shapes(*arguments: Any) -> list[Tensor]:
    return [arguments[i].new_empty(arguments[i].shape) for i in arguments[-1]]


def _save(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
    ctx.save_for_backward(*(x if isinstance(x, Tensor) else None for x in inputs))
    ctx.others = [None if isinstance(x, Tensor) else x for x in inputs]


def _backward(ctx: Any, grad_out: Tensor) -> tuple[Tensor | None, ...]:
    pairs = zip(ctx.saved_tensors, ctx.others, strict=True)
    arguments = [other if tensor is None else tensor for tensor, other in pairs]
    wanted = [i for i, needed in enumerate(ctx.needs_input_grad) if needed and i in _TRAINABLE]
    grads = torch.ops.headwise._backward(*arguments, grad_out, wanted)
    by_place = dict(zip(wanted, grads, strict=True))
    return tuple(by_place.get(i) for i in range(len(ctx.needs_input_grad)))


def attend(q: Tensor, k: Tensor, v: Tensor | None, **options: Any) -> Tensor:
    """The output, or without `v` the weights. An option that is None is unset."""
    given = {name: value for name, value in options.items() if value is not None}
    result: Tensor = torch.ops.headwise.attention(q, k, v, **given)
    return result


_load()
torch.library.register_fake("headwise::_forward", _forward_shape)
torch.library.register_fake("headwise::_backward", _backward_shapes)
torch.library.register_autograd("headwise::_forward", _backward, setup_context=_save)

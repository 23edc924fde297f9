"""What PyTorch's tools need in order to see headwise's attention as they see their own."""

from typing import Any

import torch
from torch import Tensor, fx, nn
from torch.utils.flop_counter import register_flop_formula

_COMPOSITE = torch._C.DispatchKey.CompositeImplicitAutograd


def is_exporting() -> bool:
    # In torch 2.11, torch.compiler.is_exporting() is true under torch.compile as well.
    return torch.compiler._is_exporting_flag


class Leaf(nn.Module):
    """A module that `torch.fx` records as one call, as it does those of `torch.nn`."""

    def __call__(self, *arguments: Any, **keywords: Any) -> Any:
        for x in (*arguments, *keywords.values()):
            if isinstance(x, fx.Proxy) and isinstance(x.tracer, fx.Tracer):
                path = x.tracer.path_of_module(self)
                return x.tracer.create_proxy("call_module", path, arguments, keywords)
        return super().__call__(*arguments, **keywords)


def _decompose(*arguments: Any, **keywords: Any) -> Tensor:
    """An exported graph gets PyTorch's operators, and compiled code keeps headwise's kernels."""
    operators = torch.ops.headwise
    operator = operators._portable_attention if is_exporting() else operators.attention
    result: Tensor = operator.default._op_dk(_COMPOSITE, *arguments, **keywords)
    return result


def _count_flops(operator: Any, key_products: int, value_products: int) -> None:
    """As in PyTorch's own count, hidden scores are included."""

    def flops(q: torch.Size, k: torch.Size, v: torch.Size | None, *_: Any, **__: Any) -> int:
        width = key_products * q[3] + (0 if v is None else value_products * v[3])
        return 2 * q[0] * q[1] * q[2] * k[2] * width

    register_flop_formula(operator)(flops)


def register_with_tools() -> None:
    operators = torch.ops.headwise
    operators.attention.default.py_impl(_COMPOSITE)(_decompose)
    _count_flops(operators._attention_forward, 1, 1)
    _count_flops(operators._attention_backward, 3, 2)  # it computes the scores again
    _count_flops(operators._attention_tangent, 3, 2)

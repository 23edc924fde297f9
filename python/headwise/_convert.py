"""Exact conversion between the two forms of multi-head attention.

The result has its own copy of the weights, and the original's options, type, device, mode and gate.
"""

from typing import TypeVar

import torch
from torch import Tensor

from headwise._module import MultiHeadAttention
from headwise._multi_head import MultiHeadBase
from headwise._per_head import PerHeadMultiHeadAttention

_Form = TypeVar("_Form", bound=MultiHeadBase)


def _converted(source: MultiHeadBase, form: type[_Form], state: dict[str, Tensor]) -> _Form:
    if isinstance(source, form):
        raise TypeError(f"the module is already a {form.__name__}")
    bias, output_bias = source._biases()
    with torch.device("meta"):  # which draws no random weights
        module = form(
            source.d_model,
            source.num_heads,
            d_k=source.d_k,
            d_v=source.d_v,
            kdim=source.kdim,
            vdim=source.vdim,
            bias=bias,
            output_bias=output_bias,
            dropout=source.dropout,
            **source._steps(),
        )
    module.load_state_dict(state, assign=True)  # changing the layout copies the weights
    module.set_head_gate(source.head_gate)
    return module.train(source.training)


def to_fused(per_head: PerHeadMultiHeadAttention) -> MultiHeadAttention:
    """The fused module that computes the same."""
    return _converted(per_head, MultiHeadAttention, per_head.state_dict())


def to_per_head(fused: MultiHeadAttention) -> PerHeadMultiHeadAttention:
    """The per-head module that computes the same. Heads that share keys and values get copies."""
    state = fused.state_dict()
    for name, tensor in state.items():
        if name.startswith(("W_k.", "W_v.")):
            by_head = tensor.unflatten(0, (fused.num_kv_heads, -1))
            group = fused.num_heads // fused.num_kv_heads
            state[name] = by_head.repeat_interleave(group, 0).flatten(0, 1)
    return _converted(fused, PerHeadMultiHeadAttention, state)

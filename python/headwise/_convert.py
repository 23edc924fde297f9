"""Exact conversion between the two forms of multi-head attention.

The result has its own copy of the weights, and the original's options, type, device, mode, gate and
frozen parts.
"""

import re
from typing import TypeVar

import torch
from torch import Tensor

from headwise._module import MultiHeadAttention
from headwise._multi_head import MultiHeadBase
from headwise._per_head import PerHeadMultiHeadAttention

_Form = TypeVar("_Form", bound=MultiHeadBase)


def _parameters_by_matrix(module: MultiHeadBase) -> dict[str, list[Tensor]]:
    """Under names such as "q.weight", which both forms share."""
    groups: dict[str, list[Tensor]] = {}
    for name, parameter in module.named_parameters():
        groups.setdefault(re.sub(r".*(W|linear)_", "", name), []).append(parameter)
    return groups


def _freeze_alike(source: MultiHeadBase, target: MultiHeadBase) -> None:
    sources = _parameters_by_matrix(source)
    for name, parameters in _parameters_by_matrix(target).items():
        trains, *others = {each.requires_grad for each in sources.get(name, parameters)}
        if others:
            raise ValueError(f"only some heads of W_{name} are frozen, but it is one parameter")
        for parameter in parameters:
            parameter.requires_grad_(trains)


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
            qk_gain=source.qk_gain,
            **source._steps(),
        )
    module.load_state_dict(state, assign=True)  # changing the layout copies the weights
    _freeze_alike(source, module)
    module.set_head_gate(source.head_gate)
    return module.train(source.training)


def to_fused(per_head: PerHeadMultiHeadAttention) -> MultiHeadAttention:
    """The fused module that computes the same. Raises ValueError if only some heads are frozen."""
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

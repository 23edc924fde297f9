"""The fused module. Pickled models name this file."""

from typing import Any

import torch
from torch import Tensor, nn

from headwise._functions import AttentionOptions
from headwise._inputs import checked_inputs, with_dropout, with_each_tensor
from headwise._multi_head import MultiHeadBase
from headwise._operators import attend, operators
from headwise._projections import Projection
from headwise._tools import is_exporting


def _is_just_its_weights(layer: nn.Module) -> bool:
    """False if an adapter, a hook, quantization or an export needs the layer to be called."""
    return (
        type(layer) is nn.Linear
        and type(layer.weight) in (nn.Parameter, Tensor)
        and "forward" not in layer.__dict__
        and not (layer._forward_hooks or layer._forward_pre_hooks)
        and not (layer._backward_hooks or layer._backward_pre_hooks)
        and not (nn.modules.module._has_any_global_hook() or is_exporting())  # type: ignore[no-untyped-call]
    )


def _split_heads(x: Tensor, heads: int) -> Tensor:
    """[B,L,heads * width] or [L,heads * width] -> [B,heads,L,width]."""
    return torch.unflatten(x if x.dim() == 3 else x.unsqueeze(0), -1, (heads, -1)).transpose(1, 2)


class MultiHeadAttention(MultiHeadBase):
    """Fused multi-head attention: all heads in one projection and one attention call, then W_O.

    Its state dict has the `Separate` layout (`W_q.weight`, ..., `W_o.bias`), which the C++ module
    writes by default, and it loads the other two as well.
    """

    _PER_HEAD = False

    def _add_layers(self, bias: bool, output_bias: bool) -> None:
        self.W_q = nn.Linear(self.d_model, self.num_heads * self.d_k, bias)
        self.W_k = nn.Linear(self.kdim, self.num_kv_heads * self.d_k, bias)
        self.W_v = nn.Linear(self.vdim, self.num_kv_heads * self.d_v, bias)
        self.W_o = nn.Linear(self.num_heads * self.d_v, self.d_model, output_bias)

    def _biases(self) -> tuple[bool, bool]:
        return self.W_v.bias is not None, self.W_o.bias is not None

    def _layers(self, projection: Projection) -> tuple[list[nn.Module], int]:
        heads = self.num_kv_heads if projection in ("key", "value") else self.num_heads
        return [getattr(self, "W_" + projection[0])], heads

    def _attend(
        self, query: Tensor, key: Tensor, value: Tensor | None, options: AttentionOptions
    ) -> Tensor:
        batched = query.dim() == 3
        call = with_each_tensor(
            with_dropout(options, self.training, self.dropout),
            lambda name, x: operators._for_all_heads(name, x, batched),
        )
        q, k, v = self._project(*checked_inputs(query, key, value, call))
        result = attend(
            _split_heads(q, self.num_heads),  # [B,H,L,d_k]
            _split_heads(k, self.num_kv_heads),  # [B,G,S,d_k]
            None if v is None else _split_heads(v, self.num_kv_heads),  # [B,G,S,d_v]
            **self._steps(),
            **call,
        )
        result = result if batched else result.squeeze(0)
        if value is None:
            return result
        concatenated = result.transpose(-3, -2).flatten(-2)  # [B,L,H*d_v]
        output: Tensor = self.W_o(self._gated(concatenated))  # [B,L,E]
        return output

    def _project(
        self, query: Tensor, key: Tensor, value: Tensor | None
    ) -> tuple[Tensor, Tensor, Tensor | None]:
        """query W_Q, key W_K and value W_V. Self-attention takes one product."""
        layers = (self.W_q, self.W_k, self.W_v)
        if query is key and key is value and all(_is_just_its_weights(x) for x in layers):
            biases: list[Tensor] = [layer.bias for layer in layers if layer.bias is not None]
            if len(biases) in (0, len(layers)):
                weight = torch.cat([layer.weight for layer in layers])
                projected = nn.functional.linear(
                    query, weight, torch.cat(biases) if biases else None
                )
                q, k, v = torch.split(projected, [len(layer.weight) for layer in layers], -1)
                return q, k, v
        return self.W_q(query), self.W_k(key), None if value is None else self.W_v(value)

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)  # type: ignore[no-untyped-call]
        if "d_model" not in state:  # pickled by a version that kept its sizes only in the layers
            self.d_model, self.kdim = self.W_q.in_features, self.W_k.in_features
            self.vdim = self.W_v.in_features
            self.d_k = self.W_q.out_features // self.num_heads
            self.d_v = self.W_o.in_features // self.num_heads

"""The fused module. Pickled models name this file."""

from typing import Any, Unpack

import torch
from torch import Tensor, nn

from headwise._cache import KeyValueCache
from headwise._functions import AttentionOptions, checked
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


def _normed(heads: Tensor, gain: Tensor) -> Tensor:
    return nn.functional.rms_norm(heads, gain.shape, gain.to(heads.dtype), 1e-6).to(heads.dtype)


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
        if self.qk_gain:
            self.q_gain = nn.Parameter(torch.ones(self.d_k))
            self.k_gain = nn.Parameter(torch.ones(self.d_k))

    def make_cache(
        self, batch: int, capacity: int, *, window: int | None = None, grow: bool = True
    ) -> KeyValueCache:
        """With room for `capacity` tokens, on the module's device and in its type."""
        sizes = [batch, capacity, self.num_kv_heads, self.d_k, self.d_v]
        like = next((x for x in self.parameters() if x.is_floating_point()), torch.empty(0))
        return KeyValueCache([operators._make_cache(sizes, window, grow, like)])

    def forward(
        self,
        query: Tensor,
        key: Tensor | None = None,
        value: Tensor | None = None,
        *,
        cache: KeyValueCache | None = None,
        **options: Unpack[AttentionOptions],
    ) -> Tensor:
        """`key` defaults to `query`, and `value` to `key`. New tokens follow a `cache`'s."""
        key = query if key is None else key
        return self._attend(query, key, key if value is None else value, checked(options), cache)

    def _biases(self) -> tuple[bool, bool]:
        return self.W_v.bias is not None, self.W_o.bias is not None

    def _layers(self, projection: Projection) -> tuple[list[nn.Module], int]:
        heads = self.num_kv_heads if projection in ("key", "value") else self.num_heads
        return [getattr(self, "W_" + projection[0])], heads

    def _attend(
        self,
        query: Tensor,
        key: Tensor,
        value: Tensor | None,
        options: AttentionOptions,
        cache: KeyValueCache | None = None,
    ) -> Tensor:
        batched = query.dim() == 3
        call = with_each_tensor(
            with_dropout(options, self.training, self.dropout),
            lambda name, x: operators._for_all_heads(name, x, batched),
        )
        q, k, v = self._project(*checked_inputs(query, key, value, call))
        q = _split_heads(q, self.num_heads)  # [B,H,L,d_k]
        k = _split_heads(k, self.num_kv_heads)  # [B,G,S,d_k]
        v = None if v is None else _split_heads(v, self.num_kv_heads)  # [B,G,S,d_v]
        steps = self._steps()
        if self.qk_gain:
            if not self.qk_norm:
                raise ValueError("qk_gain needs qk_norm")
            q, k, steps["qk_norm"] = _normed(q, self.q_gain), _normed(k, self.k_gain), False
        result: Tensor = (attend if cache is None else cache._attend)(q, k, v, **steps, **call)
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

import math
from typing import Literal, Unpack

import torch
from torch import Tensor, nn

from headwise._functions import AttentionOptions, checked
from headwise._operators import attend


def _with_finite_padding(x: Tensor, key_mask: Tensor | None) -> Tensor:
    """Attention ignores padding, but a NaN there would still reach a projection's gradient."""
    if key_mask is None or key_mask.dtype != torch.bool or key_mask.shape != x.shape[:-1]:
        return x
    return torch.where(key_mask.unsqueeze(-1) | x.isfinite(), x, 0)


def _check_rotary(pairing: str | None, base: float | None, d_k: int) -> None:
    if pairing not in (None, "adjacent", "split-halves"):
        raise ValueError(f"rotary must be 'adjacent', 'split-halves' or None, but is {pairing!r}")
    if pairing is not None and d_k % 2:
        raise ValueError(f"rotary positions need an even d_k, but it is {d_k}")
    if base is not None and pairing is None:
        raise ValueError("rotary_base needs rotary to name a pairing")
    if base is not None and not 0 < base < math.inf:
        raise ValueError(f"rotary_base must be positive and finite, but is {base}")


class MultiHeadAttention(nn.Module):
    """Batch-first multi-head attention, with the options of the C++ module of this name.

    Its state dict (`W_q.weight`, ..., `W_o.bias`) is the one that the C++ module writes by
    default and loads. `rotary_base` is 10000 by default. Raises ValueError for options that are
    out of range or do not fit together.
    """

    def __init__(
        self,
        d_model: int,
        num_heads: int,
        *,
        num_kv_heads: int | None = None,
        d_k: int | None = None,
        d_v: int | None = None,
        kdim: int | None = None,
        vdim: int | None = None,
        bias: bool = True,
        dropout: float = 0.0,
        rotary: Literal["adjacent", "split-halves"] | None = None,
        rotary_base: float | None = None,
        qk_norm: bool = False,
    ) -> None:
        super().__init__()
        sizes = (d_model, num_heads, num_kv_heads, d_k, d_v, kdim, vdim)
        if any(size is not None and size < 1 for size in sizes):
            raise ValueError(f"every size must be at least 1, but they are {sizes}")
        self.num_heads, self.num_kv_heads = num_heads, num_kv_heads or num_heads
        if num_heads % self.num_kv_heads:
            raise ValueError(f"num_kv_heads, {num_kv_heads}, must divide num_heads, {num_heads}")
        if d_model % num_heads and not (d_k and d_v):
            raise ValueError(f"num_heads, {num_heads}, must divide d_model, {d_model}")
        if not 0 <= dropout < 1:
            raise ValueError(f"dropout must be in [0, 1), but is {dropout}")
        _check_rotary(rotary, rotary_base, d_k or d_model // num_heads)
        self.dropout, self.qk_norm = dropout, qk_norm
        self.rotary, self.rotary_base = rotary, rotary_base

        d_k, d_v = d_k or d_model // num_heads, d_v or d_model // num_heads
        self.W_q = nn.Linear(d_model, num_heads * d_k, bias)
        self.W_k = nn.Linear(kdim or d_model, self.num_kv_heads * d_k, bias)
        self.W_v = nn.Linear(vdim or d_model, self.num_kv_heads * d_v, bias)
        self.W_o = nn.Linear(num_heads * d_v, d_model, bias)

    def forward(
        self,
        query: Tensor,
        key: Tensor | None = None,
        value: Tensor | None = None,
        **options: Unpack[AttentionOptions],
    ) -> Tensor:
        """[B,L,E], [B,S,kdim], [B,S,vdim] -> [B,L,E], or the same without B.

        `key` defaults to `query`, and `value` to `key`. A 3-D mask or bias is [B,L,S].
        """
        key = query if key is None else key
        heads = self._attend(query, key, key if value is None else value, options)
        output: Tensor = self.W_o(heads.transpose(-3, -2).flatten(-2))
        return output

    def weights(
        self, query: Tensor, key: Tensor | None = None, **options: Unpack[AttentionOptions]
    ) -> Tensor:
        """Each head's attention weights, [B,H,L,S]."""
        return self._attend(query, query if key is None else key, None, options)

    def _attend(
        self, query: Tensor, key: Tensor, value: Tensor | None, options: AttentionOptions
    ) -> Tensor:
        if query.dim() not in (2, 3):
            raise ValueError(f"query must be [B,L,E] or [L,E], but is {list(query.shape)}")
        call = dict(checked(options))
        call["dropout"] = (options.get("dropout") or self.dropout) if self.training else 0.0
        for name, tensor in options.items():
            if isinstance(tensor, Tensor):
                if name in ("mask", "bias") and tensor.dim() == 3:
                    call[name] = tensor.unsqueeze(1)
                elif name in ("key_mask", "segments") and query.dim() == 2 and tensor.dim() == 1:
                    call[name] = tensor.unsqueeze(0)

        def project(layer: nn.Linear, x: Tensor, heads: int, padded: bool = True) -> Tensor:
            x = _with_finite_padding(x, options.get("key_mask") if padded else None)
            projected: Tensor = layer(x if x.dim() == 3 else x.unsqueeze(0))
            return torch.unflatten(projected, -1, (heads, -1)).transpose(1, 2)

        result = attend(
            project(self.W_q, query, self.num_heads, padded=query is key),
            project(self.W_k, key, self.num_kv_heads),
            None if value is None else project(self.W_v, value, self.num_kv_heads),
            rotary=self.rotary,
            rotary_base=self.rotary_base,
            qk_norm=self.qk_norm,
            **call,
        )
        return result if query.dim() == 3 else result.squeeze(0)

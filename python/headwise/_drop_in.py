"""PyTorch's `scaled_dot_product_attention`, put into headwise's terms."""

import math
from collections.abc import Sequence

import torch
from torch import Tensor

from headwise._operators import attend


def _folded(x: Tensor, batch: Sequence[int]) -> Tensor:
    """[..., heads, rows, columns] with the dimensions before those as one of size `batch`."""
    return x.expand(*batch, *x.shape[-3:]).reshape(math.prod(batch), *x.shape[-3:])


def _for_heads(x: Tensor, heads: int) -> Tensor:
    if x.shape[-3] in (1, heads):
        return x.expand(*x.shape[:-3], heads, -1, -1)
    return x.repeat_interleave(heads // x.shape[-3], -3)


def _broadcast(q: Tensor, k: Tensor, v: Tensor, enable_gqa: bool) -> tuple[list[Tensor], list[int]]:
    """The three as [B,H,L,D], [B,G,S,D] and [B,G,S,Dv], and the sizes that B stands for."""
    q, k, v = (x.unsqueeze(0) if x.dim() == 2 else x for x in (q, k, v))
    counts = [x.shape[-3] for x in (q, k, v)]
    heads = counts[0] if enable_gqa else max(counts)
    if any(heads % count if enable_gqa else count not in (1, heads) for count in counts):
        rule = "divide the first" if enable_gqa else "be equal or 1 without enable_gqa"
        raise RuntimeError(f"the heads of query, key and value must {rule}, but are {counts}")
    kv_heads = counts[1] if counts[1] == counts[2] else heads
    batch = list(torch.broadcast_shapes(*(x.shape[:-3] for x in (q, k, v))))  # type: ignore[no-untyped-call]
    parts = _for_heads(q, heads), _for_heads(k, kv_heads), _for_heads(v, kv_heads)
    return [_folded(part, batch) for part in parts], batch


def scaled_dot_product_attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attn_mask: Tensor | None = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    *,
    scale: float | None = None,
    enable_gqa: bool = False,
) -> Tensor:
    """A drop-in for the function of this name in `torch.nn.functional`.

    As there, `is_causal` is top-left, leading dimensions broadcast, and `attn_mask` is bool
    (True = may attend) or is added to the scores. Here the two may also be given together.
    """
    inputs = [query, key, value]
    dimensions = max(x.dim() for x in inputs)
    if min(x.dim() for x in inputs) < 2:
        raise RuntimeError("query, key and value must each have at least 2 dimensions")
    batch = [query.shape[0]]
    usual = query.dim() == key.dim() == value.dim() == 4
    if not (usual and query.shape[:2] == key.shape[:2] == value.shape[:2]):
        inputs, batch = _broadcast(query, key, value, enable_gqa)

    is_bool = attn_mask is not None and attn_mask.dtype == torch.bool
    if attn_mask is not None:
        attn_mask = attn_mask[(None,) * (4 - attn_mask.dim())]
        shared = math.prod(attn_mask.shape[:-3]) == 1
        attn_mask = attn_mask.flatten(0, -4) if shared else _folded(attn_mask, batch)
    output = attend(
        *inputs,
        mask=attn_mask if is_bool else None,
        bias=None if is_bool else attn_mask,
        dropout=0.0 if dropout_p == 1 else dropout_p,
        causal=is_causal,
        query_offset=0,
        scale=scale,
    )
    if dimensions != 4 or len(batch) != 1:
        output = output.reshape([*batch, *output.shape[1:]][-dimensions:])
    return output * 0 if dropout_p == 1 else output

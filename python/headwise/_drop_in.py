"""PyTorch's `scaled_dot_product_attention`, put into headwise's terms."""

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.functional import scaled_dot_product_attention as pytorch_attention

from headwise._operators import attend
from headwise._tools import is_exporting

_FLOATS = (torch.float32, torch.float64, torch.bfloat16, torch.float16)


def _is_ordinary(x: Tensor) -> bool:
    return (
        type(x) in (Tensor, nn.Parameter)
        and not x.is_nested
        and x.layout == torch.strided
        and x.device.type in ("cpu", "cuda")
        and x.numel() > 0
    )


def _suits_headwise(inputs: list[Tensor], mask: Tensor | None, scale: float | None) -> bool:
    # An exported or traced model must run where headwise is not installed.
    if torch.jit.is_tracing() or is_exporting():  # type: ignore[attr-defined,no-untyped-call]
        return False
    return (
        all(_is_ordinary(x) and x.dtype in _FLOATS and x.dim() >= 2 for x in inputs)
        and (mask is None or _is_ordinary(mask))
        and (
            scale is None
            or -torch.finfo(torch.float32).max < scale < torch.finfo(torch.float32).max
        )
    )


def _is_causal_bias(mask: Tensor | None) -> bool:
    if mask is None or type(mask) in (Tensor, nn.Parameter):
        return False
    from torch.nn.attention.bias import CausalBias  # which takes seconds to import

    return isinstance(mask, CausalBias)


def _causal_offset(bias: Any, query: Tensor, key: Tensor) -> int:
    """The position of the first query. Only its fields give a CausalBias meaning, not its data."""
    sizes = [bias.seq_len_q, bias.seq_len_kv]
    if bias.variant.name == "UPPER_LEFT" or sizes[0] == sizes[1]:
        return 0
    if sizes != [query.shape[-2], key.shape[-2]]:
        raise RuntimeError(
            f"the CausalBias is for {sizes} queries and keys, but query is {list(query.shape)} and "
            f"key is {list(key.shape)}"
        )
    return int(sizes[1] - sizes[0])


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


def _mask_options(mask: Tensor | None, batch: Sequence[int]) -> dict[str, Tensor]:
    if mask is None:
        return {}
    mask = mask[(None,) * (4 - mask.dim())]
    mask = mask.flatten(0, -4) if math.prod(mask.shape[:-3]) == 1 else _folded(mask, batch)
    if mask.dtype == torch.bool:
        return {"mask": mask}
    device = mask.device.type
    # As there, autocast rounds the mask too, which can turn the lowest float32 into -inf.
    if torch.is_autocast_enabled(device) and mask.dtype in (torch.float32, *_FLOATS[2:]):
        mask = mask.to(torch.get_autocast_dtype(device))
    return {"bias": mask}


def _attend(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attn_mask: Tensor | None,
    dropout_p: float,
    is_causal: bool,
    scale: float | None,
    enable_gqa: bool,
) -> Tensor:
    inputs, offset = [query, key, value], 0
    if _is_causal_bias(attn_mask):
        if is_causal:
            raise ValueError("a CausalBias cannot be given together with is_causal")
        attn_mask, is_causal, offset = None, True, _causal_offset(attn_mask, query, key)
    if not (_suits_headwise(inputs, attn_mask, scale) and 0 <= dropout_p <= 1):
        if offset != 0:
            everything = torch.ones(query.shape[-2], key.shape[-2], device=query.device)
            attn_mask, is_causal = everything.bool().tril(offset), False
        return pytorch_attention(
            query, key, value, attn_mask, dropout_p, is_causal, scale=scale, enable_gqa=enable_gqa
        )

    dimensions, batch = max(x.dim() for x in inputs), [query.shape[0]]
    usual = query.dim() == key.dim() == value.dim() == 4
    if not (usual and query.shape[:2] == key.shape[:2] == value.shape[:2]):
        inputs, batch = _broadcast(query, key, value, enable_gqa)
    output = attend(
        *inputs,
        **_mask_options(attn_mask, batch),
        dropout=0.0 if dropout_p == 1 else dropout_p,
        causal=is_causal,
        query_offset=offset,
        scale=scale,
    )
    if dimensions != 4 or len(batch) != 1:
        output = output.reshape([*batch, *output.shape[1:]][-dimensions:])
    return output * 0 if dropout_p == 1 else output


def scaled_dot_product_attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attn_mask: Tensor | None = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    scale: float | None = None,  # TorchScript allows no default after a `*`
    enable_gqa: bool = False,
) -> Tensor:
    """A drop-in for the function of this name in `torch.nn.functional`.

    As there, `is_causal` is top-left, leading dimensions broadcast, and `attn_mask` is bool
    (True = may attend), is added to the scores, or is a `CausalBias`. Here a mask and `is_causal`
    may also be given together. Whatever headwise cannot take goes to PyTorch's own function.
    """
    if torch.jit.is_scripting():  # type: ignore[attr-defined]
        return pytorch_attention(
            query, key, value, attn_mask, dropout_p, is_causal, scale=scale, enable_gqa=enable_gqa
        )
    return _attend(query, key, value, attn_mask, dropout_p, is_causal, scale, enable_gqa)

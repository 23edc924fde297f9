"""headwise as an attention implementation of Hugging Face's transformers."""

from typing import Any

import torch
from torch import Tensor, nn

from headwise._functions import AttentionOptions, attention, attention_weights

# The tensors that models pass on to every layer, and that eager attention does not look at.
_UNRELATED = {
    *("input_ids", "decoder_input_ids", "token_type_ids", "mm_token_type_ids", "pixel_values"),
    *("labels", "shift_labels", "num_items_in_batch", "logits_to_keep"),
    *("position_ids", "cache_position", "seq_idx"),
    *("cu_seq_lens_q", "cu_seq_lens_k", "max_length_q", "max_length_k"),
}


def _mask_options(mask: Tensor, query: Tensor, key: Tensor) -> AttentionOptions:
    from headwise._transformers_mask import LazyMask

    if isinstance(mask, LazyMask):
        options = mask.options_for(query.shape[0], query.shape[2], key.shape[2])
        if options is not None:
            return options
        mask = mask.dense()
    if mask.dim() not in (3, 4) or not (mask.dtype == torch.bool or mask.is_floating_point()):
        raise ValueError(
            "headwise takes a bool or float attention mask that broadcasts to [B,H,L,S], but this "
            f"model gave {mask.dtype} {list(mask.shape)}"
        )
    mask = mask[(None,) * (4 - mask.dim())][..., : key.shape[2]]
    return {"mask": mask} if mask.dtype == torch.bool else {"bias": mask}


def _weights_are_collected() -> bool:
    """Some models keep `output_attentions` from their layers, and collect the weights by hooks."""
    from transformers.utils.output_capturing import _active_collector

    return any(name.endswith("attentions") for name in _active_collector.get() or ())  # type: ignore[no-untyped-call]


def _attend(
    module: nn.Module,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attention_mask: Tensor | None,
    dropout: float = 0.0,
    scaling: float | None = None,
    *,
    softcap: float | None = None,
    s_aux: Tensor | None = None,
    position_bias: Tensor | None = None,
    is_causal: bool | None = None,
    output_attentions: bool | None = None,
    **others: Any,
) -> tuple[Tensor, Tensor | None]:
    """[B,H,L,D], [B,G,S,D], [B,G,S,Dv] -> [B,L,H,Dv], and the weights if they are asked for.

    The window comes with the mask, as it does in eager attention, and not from `sliding_window`.
    """
    for name, other in others.items():
        if isinstance(other, Tensor) and name not in _UNRELATED:
            raise ValueError(
                f"{type(module).__name__} gives its attention a tensor that headwise does not "
                f"know, '{name}'; leave it out if it is yours, or use another attn_implementation"
            )
    if query.shape[0] != key.shape[0]:  # such as learned queries, shared by the batch
        batch = max(query.shape[0], key.shape[0])
        query, key, value = (x.expand(batch, -1, -1, -1) for x in (query, key, value))

    options: AttentionOptions = {}
    if attention_mask is not None:
        options = _mask_options(attention_mask, query, key)
    elif query.shape[2] > 1:
        causal = getattr(module, "is_causal", False) if is_causal is None else is_causal
        options = {"causal": bool(causal), "query_offset": 0}
    if position_bias is not None:
        bias, more = options.get("bias"), position_bias[(None,) * (4 - position_bias.dim())]
        options["bias"] = more if bias is None else more + bias
    options.update({"scale": scaling, "softcap": softcap, "sinks": s_aux})

    wanted = output_attentions or _weights_are_collected()
    weights = attention_weights(query, key, **options) if wanted else None
    options["dropout"] = dropout
    output = attention(query, key, value, **options)
    return output.transpose(1, 2).contiguous(), weights


def register_with_transformers() -> None:
    """Makes `attn_implementation="headwise"` available. Raises ImportError without transformers."""
    from transformers import AttentionInterface, AttentionMaskInterface

    from headwise._transformers_mask import make_mask

    AttentionInterface.register("headwise", _attend)
    AttentionMaskInterface.register("headwise", make_mask)  # or padding would be dropped

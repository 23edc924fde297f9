"""What the modules do with their options and inputs. The rules on sizes and shapes are in C++."""

from collections.abc import Callable
from typing import Any, Literal, TypedDict, cast

from torch import Tensor

from headwise._functions import AttentionOptions, checked
from headwise._operators import operators

Pairing = Literal["adjacent", "split-halves"]


class Steps(TypedDict):
    """What happens to queries and keys between their projections and the scores."""

    rotary: Pairing | None
    rotary_base: float | None
    rotary_width: int | None
    rotary_frequencies: list[float] | None
    qk_norm: bool


def completed_sizes(sizes: list[int | None], dropout: float, steps: Steps) -> list[int]:
    """d_model, num_heads, num_kv_heads, d_k, d_v, kdim and vdim, with their defaults filled in."""
    for name, value in steps.items():
        if name.startswith("rotary_") and value is not None and steps["rotary"] is None:
            raise ValueError(f"{name} needs rotary to name a pairing")
    try:
        base = 10000.0 if steps["rotary_base"] is None else steps["rotary_base"]
        rotary = steps["rotary"], base, steps["rotary_width"], steps["rotary_frequencies"]
        return list(operators._completed_sizes(sizes, dropout, *rotary))
    except RuntimeError as error:
        raise ValueError(str(error).partition(": ")[2] or str(error)) from None


def with_dropout(options: AttentionOptions, training: bool, own: float = 0.0) -> AttentionOptions:
    """`options` with their own dropout, else the module's, or none in evaluation mode."""
    rate = checked(options).get("dropout")
    return {**options, "dropout": (own if rate is None else rate) if training else 0.0}


def with_each_tensor(
    options: AttentionOptions, change: Callable[[str, Tensor], Tensor]
) -> AttentionOptions:
    changed: dict[str, Any] = {
        name: change(name, x) if isinstance(x, Tensor) else x for name, x in options.items()
    }
    return cast(AttentionOptions, changed)


def checked_inputs(
    query: Tensor, key: Tensor, value: Tensor | None, options: AttentionOptions
) -> tuple[Tensor, Tensor, Tensor | None]:
    """The three with finite padding. Those that were one tensor still are."""
    for name, x in (("query", query), ("key", key), ("value", value)):
        if x is not None and x.dim() not in (2, 3):
            raise ValueError(f"{name} must be [B,L,E] or [L,E], but is {list(x.shape)}")
    share_numbers = options.get("segments") is not None and options.get("query_segments") is None
    if share_numbers and query is not key and not query.equal(key):
        raise ValueError(
            "segments number the tokens of one sequence, but query and key differ; in "
            "cross-attention, give query_segments too"
        )
    key_mask = options.get("key_mask")
    if key_mask is None:
        return query, key, value
    finite_key = operators._with_finite_padding(key, key_mask)
    if value is not None:
        value = finite_key if value is key else operators._with_finite_padding(value, key_mask)
    return finite_key if query is key else query, finite_key, value

"""Attention as a function. docs/attention.md states the contract."""

from collections.abc import Iterable
from typing import Literal, TypedDict, Unpack

from torch import Tensor, fx

from headwise._operators import attend, operators


class AttentionOptions(TypedDict, total=False):
    """The keywords of every function and module here. All combine; None means unset."""

    scale: float | None
    causal: bool | None
    query_offset: int | None
    window: int | None
    mask: Tensor | None
    key_mask: Tensor | None
    segments: Tensor | None
    query_segments: Tensor | None
    key_ranges: Tensor | None
    positions: Tensor | None
    bias: Tensor | None
    relative_bias: Tensor | None
    alibi: Tensor | None
    softcap: float | None
    sinks: Tensor | None
    dropout: float | None
    backend: Literal["auto", "reference", "flash", "torch"] | None


_NAMES = tuple(AttentionOptions.__annotations__)


def checked(options: AttentionOptions) -> AttentionOptions:
    for name in options:
        if name not in _NAMES:
            raise TypeError(f"headwise has no option '{name}'; it has {', '.join(_NAMES)}")
    return options


def _given(v: Tensor) -> Tensor:
    if not isinstance(v, Tensor | fx.Proxy):
        raise TypeError(f"v must be a tensor, but is {type(v).__name__}")
    return v


def attention(q: Tensor, k: Tensor, v: Tensor, **options: Unpack[AttentionOptions]) -> Tensor:
    """softmax(q k^T * scale) v: [B,H,L,D], [B,G,S,D], [B,G,S,Dv] -> [B,H,L,Dv].

    The inputs may also be [B,L,D] or [L,D]. Raises RuntimeError, naming the rule and the values
    received, for a shape, type or device that does not fit.
    """
    return attend(q, k, _given(v), **checked(options))


def attention_with_lse(
    q: Tensor, k: Tensor, v: Tensor, **options: Unpack[AttentionOptions]
) -> tuple[Tensor, Tensor]:
    """The output, and each query's log-sum-exp [B,H,L], in which a sink counts as a key."""
    both = operators._apart(q, attend(q, k, _given(v), **checked(options), with_lse=True))
    return both[0], both[1]


def merge_attention(parts: Iterable[tuple[Tensor, Tensor]]) -> tuple[Tensor, Tensor]:
    """From such pairs over disjoint keys to the pair over all. Give any sinks to just one part."""
    pairs = list(parts)
    if not pairs:
        raise ValueError("merge_attention needs at least one part")
    both = operators._merged([output for output, _ in pairs], [lse for _, lse in pairs])
    return both[0], both[1]


def attention_weights(q: Tensor, k: Tensor, **options: Unpack[AttentionOptions]) -> Tensor:
    """The weights [B,H,L,S], after softmax and before dropout. Raises as `attention` does."""
    return attend(q, k, None, **checked(options))

"""What the modules have in common."""

from collections.abc import Iterable
from typing import Unpack

from torch import Tensor

from headwise._functions import AttentionOptions, checked
from headwise._inputs import Pairing, Steps
from headwise._projections import Projections
from headwise._tools import Leaf


class Attention(Leaf):
    def weights(
        self, query: Tensor, key: Tensor | None = None, **options: Unpack[AttentionOptions]
    ) -> Tensor:
        """The attention weights, [..., L, S]. Multi-head attention gives [B,H,L,S]."""
        return self._attend(query, query if key is None else key, None, checked(options))

    def forward(
        self,
        query: Tensor,
        key: Tensor | None = None,
        value: Tensor | None = None,
        **options: Unpack[AttentionOptions],
    ) -> Tensor:
        """`key` defaults to `query`, and `value` to `key`."""
        key = query if key is None else key
        return self._attend(query, key, key if value is None else value, checked(options))

    def _attend(
        self, query: Tensor, key: Tensor, value: Tensor | None, options: AttentionOptions
    ) -> Tensor:
        """The output or, without `value`, the weights."""
        raise NotImplementedError


class ProjectingAttention(Attention, Projections):
    """[B,L,E], [B,S,kdim], [B,S,vdim] -> [B,L,E], or [B,L,d_v] from a single head.

    The inputs may also lack the batch. A 3-D mask or bias is [B,L,S].
    """

    d_model: int
    d_k: int
    d_v: int
    kdim: int
    vdim: int
    dropout: float
    rotary: Pairing | None
    rotary_base: float | None
    rotary_width: int | None = None  # which an older pickle lacks, like the next
    rotary_frequencies: list[float] | None = None
    qk_norm: bool

    def _set_rotary(
        self,
        pairing: Pairing | None,
        base: float | None,
        width: int | None,
        frequencies: Iterable[float] | None,
    ) -> None:
        self.rotary, self.rotary_base, self.rotary_width = pairing, base, width
        self.rotary_frequencies = None if frequencies is None else [*map(float, frequencies)]

    def _steps(self) -> Steps:
        return {
            "rotary": self.rotary,
            "rotary_base": self.rotary_base,
            "rotary_width": self.rotary_width,
            "rotary_frequencies": self.rotary_frequencies,
            "qk_norm": self.qk_norm,
        }

    def extra_repr(self) -> str:
        options = {"d_k": self.d_k, "d_v": self.d_v, "dropout": self.dropout, **self._steps()}
        return ", ".join(f"{name}={value!r}" for name, value in options.items() if value)

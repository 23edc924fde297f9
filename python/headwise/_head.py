from collections.abc import Iterable

from torch import Tensor, nn

from headwise._base import ProjectingAttention
from headwise._functions import AttentionOptions
from headwise._inputs import Pairing, checked_inputs, completed_sizes, with_dropout
from headwise._operators import attend
from headwise._projections import Projection


class AttentionHead(ProjectingAttention):
    """One head: Attention(query W_Q, key W_K, value W_V).

    Three sizes are in the textbook's order, `AttentionHead(d_k, d_v, d_model)`. `d_v` is `d_k` by
    default, and `rotary_base` 10000. Raises ValueError for options that are out of range.
    """

    def __init__(
        self,
        d_model: int,
        d_k: int,
        *textbook: int,
        d_v: int | None = None,
        kdim: int | None = None,
        vdim: int | None = None,
        bias: bool = True,
        dropout: float = 0.0,
        rotary: Pairing | None = None,
        rotary_base: float | None = None,
        rotary_width: int | None = None,
        rotary_frequencies: Iterable[float] | None = None,
        qk_norm: bool = False,
    ) -> None:
        super().__init__()
        if textbook:
            if len(textbook) != 1 or d_v is not None:
                raise TypeError("the sizes are (d_model, d_k) or (d_k, d_v, d_model)")
            d_k, d_v, d_model = d_model, d_k, textbook[0]
        self.dropout, self.qk_norm = dropout, qk_norm
        self._set_rotary(rotary, rotary_base, rotary_width, rotary_frequencies)
        sizes = [d_model, 1, 1, d_k, d_k if d_v is None else d_v, kdim, vdim]
        self.d_model, _, _, self.d_k, self.d_v, self.kdim, self.vdim = completed_sizes(
            sizes, dropout, self._steps()
        )

        self.linear_q = nn.Linear(self.d_model, self.d_k, bias)
        self.linear_k = nn.Linear(self.kdim, self.d_k, bias)
        self.linear_v = nn.Linear(self.vdim, self.d_v, bias)

    def _layers(self, projection: Projection) -> tuple[list[nn.Module], int]:
        if projection == "output":
            raise ValueError("a single head does not have W_O")
        return [getattr(self, "linear_" + projection[0])], 1

    def _attend(
        self, query: Tensor, key: Tensor, value: Tensor | None, options: AttentionOptions
    ) -> Tensor:
        query, key, value = checked_inputs(query, key, value, options)
        q = self.linear_q(query)  # [B,L,d_k]
        k = self.linear_k(key)  # [B,S,d_k]
        v = None if value is None else self.linear_v(value)  # [B,S,d_v]
        call = with_dropout(options, self.training, self.dropout)
        return attend(q, k, v, **self._steps(), **call)  # [B,L,d_v]

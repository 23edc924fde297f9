from collections.abc import Iterable
from typing import Any, cast

import torch
from torch import Tensor, nn

from headwise._functions import AttentionOptions
from headwise._head import AttentionHead
from headwise._inputs import with_each_tensor
from headwise._multi_head import MultiHeadBase
from headwise._operators import operators
from headwise._projections import Projection


class PerHeadMultiHeadAttention(MultiHeadBase):
    """Multi-head attention as the textbook writes it: Concat(head_1, ..., head_H) W_O.

    Its state dict has the `PerHead` layout, and it loads the other two as well.
    """

    _PER_HEAD = True

    def _add_layers(self, bias: bool, output_bias: bool) -> None:
        if self.num_kv_heads != self.num_heads:
            raise ValueError(
                f"each head has its own keys and values, so num_kv_heads must be {self.num_heads}, "
                f"but is {self.num_kv_heads}; use MultiHeadAttention for grouped heads"
            )
        self.heads = nn.ModuleList(
            AttentionHead(
                self.d_model,
                self.d_k,
                d_v=self.d_v,
                kdim=self.kdim,
                vdim=self.vdim,
                bias=bias,
                dropout=self.dropout,
                **self._steps(),
            )
            for _ in range(self.num_heads)
        )
        self.linear_o = nn.Linear(self.num_heads * self.d_v, self.d_model, output_bias)

    def __setattr__(self, name: str, value: Any) -> None:
        """An edit of an option that the heads carry out reaches them."""
        super().__setattr__(name, value)
        if name in ("dropout", "qk_norm") or name.startswith("rotary"):
            for head in getattr(self, "heads", ()):
                setattr(head, name, value)

    def _biases(self) -> tuple[bool, bool]:
        head = cast(AttentionHead, self.heads[0])
        return head.linear_v.bias is not None, self.linear_o.bias is not None

    def _layers(self, projection: Projection) -> tuple[list[nn.Module], int]:
        owners = [self] if projection == "output" else self.heads
        return [getattr(each, "linear_" + projection[0]) for each in owners], self.num_heads

    def _attend(
        self, query: Tensor, key: Tensor, value: Tensor | None, options: AttentionOptions
    ) -> Tensor:
        heads = cast(Iterable[AttentionHead], self.heads)
        calls = [(head, self._for_head(options, h)) for h, head in enumerate(heads)]
        if value is None:
            return torch.stack([head.weights(query, key, **call) for head, call in calls], -3)
        outputs = [head(query, key, value, **call) for head, call in calls]  # [B,L,d_v] each
        concatenated = torch.cat(outputs, -1)  # [B,L,H*d_v]
        output: Tensor = self.linear_o(self._gated(concatenated))  # [B,L,E]
        return output

    def _for_head(self, options: AttentionOptions, h: int) -> AttentionOptions:
        return with_each_tensor(
            options, lambda name, x: operators._for_one_head(name, x, h, self.num_heads)
        )

"""The two modules that have no parameters."""

from typing import Unpack

from torch import Tensor, nn

from headwise._functions import AttentionOptions, attention, attention_weights
from headwise._inputs import with_dropout


class _WithoutParameters(nn.Module):
    def forward(
        self,
        query: Tensor,
        key: Tensor | None = None,
        value: Tensor | None = None,
        **options: Unpack[AttentionOptions],
    ) -> Tensor:
        """Takes what `attention` takes. `key` defaults to `query`, and `value` to `key`."""
        key = query if key is None else key
        value = key if value is None else value
        return attention(query, key, value, **with_dropout(self._scaled(options), self.training))

    def weights(
        self, query: Tensor, key: Tensor | None = None, **options: Unpack[AttentionOptions]
    ) -> Tensor:
        """The attention weights, [..., L, S]."""
        return attention_weights(query, query if key is None else key, **self._scaled(options))

    def _scaled(self, options: AttentionOptions) -> AttentionOptions:
        return options


class DotProductAttention(_WithoutParameters):
    """softmax(Q K^T) V. A call raises RuntimeError if `scale` is anything but 1."""

    def _scaled(self, options: AttentionOptions) -> AttentionOptions:
        if options.get("scale") not in (None, 1):
            raise RuntimeError(
                f"the scale of DotProductAttention is always 1, but {options['scale']} was given; "
                "use ScaledDotProductAttention"
            )
        return {**options, "scale": 1.0}


class ScaledDotProductAttention(_WithoutParameters):
    """softmax(Q K^T / sqrt(d_k)) V. The `scale` option replaces 1 / sqrt(d_k)."""

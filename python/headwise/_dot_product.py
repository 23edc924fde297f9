"""The two modules that have no parameters. They take what `attention` takes."""

from torch import Tensor

from headwise._base import Attention
from headwise._functions import AttentionOptions
from headwise._inputs import with_dropout
from headwise._operators import attend


class DotProductAttention(Attention):
    """softmax(Q K^T) V. A call raises RuntimeError if `scale` is anything but 1."""

    def _attend(
        self, query: Tensor, key: Tensor, value: Tensor | None, options: AttentionOptions
    ) -> Tensor:
        if options.get("scale") not in (None, 1):
            raise RuntimeError(
                f"the scale of DotProductAttention is always 1, but {options['scale']} was given; "
                "use ScaledDotProductAttention"
            )
        return attend(query, key, value, **with_dropout({**options, "scale": 1.0}, self.training))


class ScaledDotProductAttention(Attention):
    """softmax(Q K^T / sqrt(d_k)) V. The `scale` option replaces 1 / sqrt(d_k)."""

    def _attend(
        self, query: Tensor, key: Tensor, value: Tensor | None, options: AttentionOptions
    ) -> Tensor:
        return attend(query, key, value, **with_dropout(options, self.training))

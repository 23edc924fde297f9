"""A replacement for `torch.nn.MultiheadAttention`. docs/python.md says what differs."""

from typing import TypeVar

import torch
from torch import Tensor, nn
from torch.nn import functional

from headwise._drop_in import scaled_dot_product_attention
from headwise._tools import Leaf

__all__ = ["MultiheadAttention", "convert"]
_Model = TypeVar("_Model", bound=nn.Module)


def _do_nothing(module: nn.Module, inputs: tuple[Tensor]) -> None:
    pass


def _with_a_hook() -> nn.Module:
    """Unless a part has a hook, `nn.TransformerEncoderLayer` skips its attention in evaluation.

    This part is never called, since TorchScript cannot pass keywords to a module that has one.
    """
    part = nn.Identity()
    part.register_forward_pre_hook(_do_nothing)
    return part


def _as_bias(name: str, mask: Tensor, shapes: list[list[int]], like: Tensor) -> Tensor:
    """What PyTorch's mask adds to the scores: true hides a key."""
    if not any([list(mask.shape) == shape for shape in shapes]):  # noqa: C419
        raise RuntimeError(f"{name} must have a shape in {shapes}, but has {list(mask.shape)}")
    if mask.dtype == torch.bool:
        return torch.zeros_like(mask, dtype=like.dtype).masked_fill(mask, float("-inf"))
    if not mask.is_floating_point():
        raise RuntimeError(f"{name} must be bool or float, but is {mask.dtype}")
    return mask


def _weights(q: Tensor, k: Tensor, bias: Tensor | None) -> Tensor:
    scores: Tensor = (q * q.size(-1) ** -0.5) @ k.mT
    if bias is None:
        return scores.softmax(-1)
    blind = bias.isneginf().all(-1, keepdim=True)  # the softmax of such a row would be NaN
    return (scores + bias.masked_fill(blind, 0)).softmax(-1).masked_fill(blind, 0).to(scores.dtype)


class MultiheadAttention(Leaf, nn.MultiheadAttention):
    """PyTorch's module in its constructor, call, results and state dict, on headwise's kernels."""

    def __init__(
        self,
        embed_dim: int,
        num_heads: int,
        dropout: float = 0.0,
        bias: bool = True,
        add_bias_kv: bool = False,
        add_zero_attn: bool = False,
        kdim: int | None = None,
        vdim: int | None = None,
        batch_first: bool = False,
        device: torch.types.Device = None,
        dtype: torch.dtype | None = None,
    ) -> None:
        options = dropout, bias, add_bias_kv, add_zero_attn, kdim, vdim, batch_first, device, dtype
        super().__init__(embed_dim, num_heads, *options)
        self.no_fast_path = _with_a_hook()

    def forward(
        self,
        query: Tensor,
        key: Tensor,
        value: Tensor,
        key_padding_mask: Tensor | None = None,
        need_weights: bool = True,
        attn_mask: Tensor | None = None,
        average_attn_weights: bool = True,
        is_causal: bool = False,
    ) -> tuple[Tensor, Tensor | None]:
        """The output and, with `need_weights`, the weights after dropout. Without, it is fused."""
        if is_causal and attn_mask is None:
            raise RuntimeError("is_causal only says that attn_mask is causal, so give that too")
        if query.is_nested or key.is_nested or value.is_nested:
            if not (query is key and key is value) or not (
                self.batch_first and attn_mask is None and key_padding_mask is None
            ):
                raise RuntimeError("a nested tensor needs batch_first self-attention and no mask")
            return self._attend_nested(query, need_weights, average_attn_weights)
        # PyTorch takes the hint in just these calls.
        causal = is_causal and key_padding_mask is None and not need_weights
        mask = None if causal else attn_mask
        return self._attend(
            query, key, value, key_padding_mask, mask, causal, need_weights, average_attn_weights
        )

    def _attend(
        self,
        query: Tensor,
        key: Tensor,
        value: Tensor,
        padding: Tensor | None,
        mask: Tensor | None,
        causal: bool,
        need_weights: bool,
        average: bool,
    ) -> tuple[Tensor, Tensor | None]:
        batched = query.dim() == 3
        q, k, v = [self._split_heads(x) for x in self._project(query, key, value)]  # [B,H,*,D]
        if not (
            query.dim() == key.dim() == value.dim()
            and q.size(0) == k.size(0)
            and k.shape == v.shape
        ):
            raise RuntimeError(
                "query, key and value must have one batch size, and key and value one length, but "
                f"are {list(query.shape)}, {list(key.shape)} and {list(value.shape)}"
            )
        bias = self._bias(q, k, padding, mask, batched)
        k, v = self._with_added_keys(k, self.bias_k), self._with_added_keys(v, self.bias_v)
        if bias is not None and (self.bias_k is not None or self.add_zero_attn):
            bias = functional.pad(bias, [0, k.size(2) - bias.size(-1)])

        dropout = self.dropout if self.training else 0.0
        weights: Tensor | None = None
        if need_weights:
            weights = functional.dropout(_weights(q, k, bias), dropout, self.training)
            heads = weights @ v
            weights = weights.mean(1) if average else weights
            weights = weights if batched else weights.squeeze(0)
        else:
            heads = scaled_dot_product_attention(q, k, v, bias, float(dropout), causal)
        in_order = heads.transpose(1, 2) if self.batch_first else heads.permute(2, 0, 1, 3)
        joined = in_order.flatten(2)
        return self.out_proj(joined if batched else joined.flatten(0, 1)), weights

    def _project(self, query: Tensor, key: Tensor, value: Tensor) -> list[Tensor]:
        """One product for all the inputs that are one tensor."""
        width, weight, bias = self.embed_dim, self.in_proj_weight, self.in_proj_bias
        weights: list[Tensor] = []
        if weight is None:
            inputs = [query, key, value]
            weights = [self.q_proj_weight, self.k_proj_weight, self.v_proj_weight]
        elif query is key and key is value:
            inputs, weights = [query], [weight]
        elif key is value:
            inputs, weights = [query, key], list(torch.split(weight, [width, 2 * width]))
        else:
            inputs, weights = [query, key, value], list(weight.chunk(3))
        projected: list[Tensor] = []
        for x, matrix in zip(inputs, weights):  # noqa: B905
            own = None if bias is None else bias.narrow(0, len(projected) * width, len(matrix))
            projected += list(torch.split(functional.linear(x, matrix, own), width, -1))
        return projected

    def _split_heads(self, x: Tensor) -> Tensor:
        """[B,L,E], [L,B,E] or [L,E] -> [B,H,L,D]."""
        if x.dim() != 2 and x.dim() != 3:
            raise RuntimeError(f"the inputs must have 2 or 3 dimensions, but one has {x.dim()}")
        x = x.unsqueeze(0) if x.dim() == 2 else x if self.batch_first else x.transpose(0, 1)
        return torch.unflatten(x, 2, [self.num_heads, self.head_dim]).transpose(1, 2)

    def _bias(
        self, q: Tensor, k: Tensor, padding: Tensor | None, mask: Tensor | None, batched: bool
    ) -> Tensor | None:
        """Both masks as one that broadcasts to [B,H,L,S]."""
        batch, heads, queries, keys = q.size(0), self.num_heads, q.size(2), k.size(2)
        if mask is not None:
            shapes = [[queries, keys], [batch * heads, queries, keys]]
            mask = _as_bias("attn_mask", mask, shapes, q)
            mask = mask if mask.dim() == 2 else torch.unflatten(mask, 0, [batch, heads])
        if padding is None:
            return mask
        padding = _as_bias("key_padding_mask", padding, [[batch, keys] if batched else [keys]], q)
        padding = padding.reshape(batch, 1, 1, keys)
        return padding if mask is None else mask + padding

    def _with_added_keys(self, x: Tensor, learned: Tensor | None) -> Tensor:
        """Keys or values, and after them those of `add_bias_kv` and `add_zero_attn`."""
        if learned is not None:
            row = learned.reshape(1, self.num_heads, 1, -1).to(x.dtype)
            x = torch.cat([x, row.expand(x.size(0), -1, -1, -1)], 2)
        return functional.pad(x, [0, 0, 0, 1]) if self.add_zero_attn else x

    @torch.jit.unused
    def _attend_nested(
        self, rows: Tensor, need_weights: bool, average: bool
    ) -> tuple[Tensor, Tensor | None]:
        """`nn.TransformerEncoder` makes a nested tensor of a padded batch in evaluation."""
        lengths = [len(row) for row in rows.unbind()]
        x = nn.utils.rnn.pad_sequence(list(rows.unbind()), batch_first=True)
        ends = torch.tensor(lengths, device=x.device).unsqueeze(1)
        padding = torch.arange(x.size(1), device=x.device) >= ends
        output, weights = self._attend(x, x, x, padding, None, False, need_weights, average)
        if weights is not None:
            weights = weights.masked_fill(
                padding.view(len(x), *[1] * (weights.dim() - 3), -1, 1), 0
            )
        real = [row[:length] for row, length in zip(output, lengths, strict=True)]
        return torch.nested.as_nested_tensor(real, layout=rows.layout), weights


def convert(model: _Model) -> _Model:
    """Makes every `torch.nn.MultiheadAttention` in `model` headwise's, in place, and returns it.

    They stay the same objects, with their parameters and hooks, so an optimizer carries on. Raises
    TypeError, with the model unchanged, for one whose class or `forward` is not PyTorch's own.
    """
    found = {
        name: module
        for name, module in model.named_modules()
        if isinstance(module, nn.MultiheadAttention) and not isinstance(module, MultiheadAttention)
    }
    for name, module in found.items():
        if type(module) is not nn.MultiheadAttention or "forward" in vars(module):
            raise TypeError(
                f"{name or 'the module'} is a {type(module).__name__} with behaviour of its own, "
                "which converting would lose; convert before wrapping or parametrizing it, or "
                "derive its class from headwise.nn.MultiheadAttention"
            )
    for module in found.values():
        module.__class__ = MultiheadAttention
        module.no_fast_path = _with_a_hook()
    return model

"""The pre-norm transformer of src/model, restated so that PyTorch can look inside it."""

import math
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from headwise._cache import KeyValueCache, check_distances_hold
from headwise._description import Options
from headwise._module import MultiHeadAttention
from headwise._per_head import PerHeadMultiHeadAttention


class SquaredRelu(nn.Module):
    def forward(self, x: Tensor) -> Tensor:
        return x.relu().square()


class Gated(nn.Module):
    def __init__(self, curve: nn.Module) -> None:
        super().__init__()
        self.curve: Callable[[Tensor], Tensor] = curve

    def forward(self, x: Tensor) -> Tensor:
        gate, value = x.chunk(2, -1)
        return self.curve(gate) * value


_ACTIVATIONS: dict[str, Callable[[], nn.Module]] = {
    "gelu": nn.GELU,
    "gelu-tanh": lambda: nn.GELU("tanh"),
    "relu": nn.ReLU,
    "squared-relu": SquaredRelu,
    "swiglu": lambda: Gated(nn.SiLU()),
    "geglu": lambda: Gated(nn.GELU()),
    "geglu-tanh": lambda: Gated(nn.GELU("tanh")),
}


def _norm(o: Options) -> nn.Module:
    if o.norm == "rms":
        return nn.RMSNorm(o.width, o.norm_epsilon)
    return nn.LayerNorm(o.width, o.norm_epsilon, bias=o.bias)


def _attention(o: Options, rotary: bool) -> nn.Module:
    form = MultiHeadAttention if o.attention == "fused" else PerHeadMultiHeadAttention
    return form(
        o.width,
        o.heads,
        num_kv_heads=o.kv_heads,
        d_k=o.head_width,
        d_v=o.head_width,
        bias=o.bias or o.qkv_bias,
        output_bias=o.bias,
        dropout=o.dropout,
        qk_norm=o.qk_norm,
        qk_gain=o.qk_gain,
        rotary=o.rotary_pairing if rotary else None,
        rotary_base=o.rotary_base if rotary and not o.rotary_frequencies else None,
        rotary_width=o.rotary_width if rotary and o.rotary_width else None,
        rotary_frequencies=o.rotary_frequencies if rotary and o.rotary_frequencies else None,
    )


def _sinusoids(positions: Tensor, width: int) -> Tensor:
    """Feature 2i is sin(p / 10000^(2i/E)), and feature 2i + 1 its cosine."""
    exponents = torch.arange(0, width, 2, dtype=torch.float64, device=positions.device) / width
    angles = positions[..., None] / 10000**exponents
    return torch.stack([angles.sin(), angles.cos()], -1).flatten(-2)[..., :width]


def _alibi_slopes(heads: int, device: torch.device) -> Tensor:
    """2^(-8/H), 2^(-16/H), ...; where H is not a power of two, the extra heads fall in between."""
    whole, steps = 2 ** int(math.log2(heads)), torch.arange(heads, device=device)
    return torch.pow(2, -8 / whole * torch.where(steps < whole, steps + 1, steps - whole + 0.5))


class Block(nn.Module):
    def __init__(self, o: Options, is_decoder: bool) -> None:
        super().__init__()
        self.attention_norm, self.attention = _norm(o), _attention(o, o.positions == "rotary")
        if is_decoder:
            self.cross_attention_norm, self.cross_attention = _norm(o), _attention(o, rotary=False)
        self.has_mlp = o.mlp != "none"
        if self.has_mlp:
            self.mlp_norm = _norm(o)
            self.mlp_in = nn.Linear(o.width, o.mlp_width * (2 if "glu" in o.mlp else 1), o.bias)
            self.activation = _ACTIVATIONS[o.mlp]()
            self.mlp_out = nn.Linear(o.mlp_width, o.width, o.bias)
        self.dropout: Callable[[Tensor], Tensor] = nn.Dropout(o.dropout)

    def forward(
        self, x: Tensor, own: dict[str, Any], memory: Tensor | None, cross: dict[str, Any]
    ) -> Tensor:
        x = x + self.dropout(self.attention(self.attention_norm(x), **own))
        if memory is not None:
            x = x + self.dropout(
                self.cross_attention(self.cross_attention_norm(x), memory, **cross)
            )
        if self.has_mlp:
            x = x + self.dropout(self.mlp_out(self.activation(self.mlp_in(self.mlp_norm(x)))))
        return x


class Stack(nn.Module):
    """An encoder or a decoder: tokens [B,L] -> states [B,L,E]."""

    def __init__(self, o: Options, is_decoder: bool = False) -> None:
        super().__init__()
        self._options = o
        self.token_embedding = nn.Embedding(o.logit_count if is_decoder else o.vocab_size, o.width)
        if o.positions == "learned":
            self.position_embedding = nn.Embedding(o.context, o.width)
        self.dropout = nn.Dropout(o.dropout)
        self.blocks = nn.ModuleList(Block(o, is_decoder) for _ in range(o.layers))
        self.final_norm = _norm(o)

    @property
    def options(self) -> Options:
        """The fields of the recipe's `model` that it was built with."""
        return self._options

    def embed(
        self,
        tokens: Tensor,
        key_mask: Tensor | None,
        cache: KeyValueCache | None,
        positions: Tensor | None,
    ) -> Tensor:
        """By default, a token's position is the number of real tokens before it."""
        o, earlier = self.options, 0 if cache is None else cache.length()
        if tokens.dim() != 2 or earlier + tokens.shape[1] > o.context:
            raise ValueError(
                f"tokens must be [B,L] with L up to the context of {o.context}, less the {earlier} "
                f"in any cache, but are {list(tokens.shape)}"
            )
        real = torch.ones_like(tokens) if key_mask is None else key_mask.long()
        x: Tensor = self.token_embedding(tokens * real)
        if positions is None:
            positions = (
                real.cumsum(1) - real + (0 if cache is None else cache.real_lengths()[:, None])
            )
        if o.positions == "learned":
            x = x + self.position_embedding(positions)
        elif o.positions == "sinusoidal":
            x = x * math.sqrt(o.width) + _sinusoids(positions, o.width).to(x.dtype)
        return x

    def forward(
        self,
        tokens: Tensor,
        key_mask: Tensor | None = None,
        memory: Tensor | None = None,
        memory_mask: Tensor | None = None,
        cache: KeyValueCache | None = None,
        positions: Tensor | None = None,
        key_ranges: Tensor | None = None,
    ) -> Tensor:
        o = self.options
        cross = {"scale": None if o.scaled else 1.0, "key_mask": memory_mask}
        own = {
            "scale": cross["scale"],
            "key_mask": key_mask,
            "causal": o.causal or memory is not None,
            "window": o.window or None,
            "alibi": _alibi_slopes(o.heads, tokens.device) if o.positions == "alibi" else None,
            "positions": positions if o.positions == "rotary" else None,
            "key_ranges": key_ranges,
        }
        x = self.dropout(self.embed(tokens, key_mask, cache, positions))
        caches = [] if cache is None else cache.layers
        for i, block in enumerate(self.blocks):
            x = block(x, own if cache is None else own | {"cache": caches[i]}, memory, cross)
        states: Tensor = self.final_norm(x)
        return states


class Transformer(Stack):
    """A stack under a head: of the next token, of a label, or of a decoder's next token."""

    def __init__(self, o: Options) -> None:
        super().__init__(o)
        self.decoder = Stack(o, is_decoder=True) if o.task == "pairs" else None
        self.head = nn.Linear(o.width, o.logit_count, bias=o.task == "labels")
        if o.tied and o.task != "labels":
            self.tie()

    def tie(self) -> None:
        self.head.weight = (self.decoder or self).token_embedding.weight

    def is_tied(self) -> bool:
        return self.head.weight is (self.decoder or self).token_embedding.weight

    def forward(  # type: ignore[override]
        self,
        tokens: Tensor,
        key_mask: Tensor | None = None,
        answer: Tensor | None = None,
        *,
        cache: KeyValueCache | None = None,
        positions: Tensor | None = None,
        key_ranges: Tensor | None = None,
    ) -> Tensor:
        """Tokens [B,L] -> logits [B,L,V], or [B,T,V] for an `answer`, or [B,1,V] for a label.

        `key_mask` is bool [B,L], true for a real token. A model of pairs needs the `answer` so far,
        [B,T], which begins with the token 0. With a `cache` the tokens continue those in it.
        """
        if (answer is None) != (self.decoder is None):
            raise ValueError("a model of pairs needs the answer so far, and no other takes one")
        if self.options.window or self.options.positions == "alibi":
            check_distances_hold(cache, key_mask, positions is None and key_ranges is None)
        states = super().forward(
            tokens, key_mask, None, None, cache, positions, key_ranges
        )  # [B,L,E]
        if self.decoder is not None:
            states = self.decoder(answer, memory=states, memory_mask=key_mask)
        elif self.options.task == "labels":
            real = (torch.ones_like(tokens) if key_mask is None else key_mask)[..., None]
            states = (states * real).sum(1, keepdim=True) / real.sum(1, keepdim=True)
        logits: Tensor = self.head(states)
        return logits

"""What the two forms of multi-head attention have in common."""

import re
from collections.abc import Iterable
from typing import Any, ClassVar

from torch import Tensor

from headwise._base import ProjectingAttention
from headwise._inputs import Pairing, completed_sizes
from headwise._operators import operators

# The name of W_Q's weight tells the layout of a state dict.
_FIRST_NAMES = (
    *("W_q.weight", "heads.0.linear_q.weight", "in_proj_weight", "q_proj_weight"),
    *("linear_qkv.weight", "linear_q.weight"),
)
_ANY_LAYOUT = re.compile(r"(W_[qkvo]|heads|linear_(qkv|[qkvo])|out_proj)\.|(in|[qkv])_proj_")


class MultiHeadBase(ProjectingAttention):
    _PER_HEAD: ClassVar[bool]
    head_gate: Tensor | None = None
    qk_gain = False

    def __init__(
        self,
        d_model: int,
        num_heads: int,
        *textbook: int,
        num_kv_heads: int | None = None,
        d_k: int | None = None,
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
        qk_gain: bool = False,
        output_bias: bool | None = None,
    ) -> None:
        """Four sizes are in the textbook's order, `(n_heads, d_k, d_v, d_model)`.

        `rotary_base` is 10000 by default. Raises ValueError for options that are out of range or
        do not fit together.
        """
        super().__init__()
        if textbook:
            if len(textbook) != 2 or d_k is not None or d_v is not None:
                raise TypeError(
                    "the sizes are (d_model, num_heads) or (n_heads, d_k, d_v, d_model)"
                )
            num_heads, d_k, d_v, d_model = d_model, num_heads, *textbook
        self.dropout, self.qk_norm = dropout, qk_norm
        self._set_rotary(rotary, rotary_base, rotary_width, rotary_frequencies)
        sizes = [d_model, num_heads, num_kv_heads, d_k, d_v, kdim, vdim]
        (
            self.d_model,
            self.num_heads,
            self.num_kv_heads,
            self.d_k,
            self.d_v,
            self.kdim,
            self.vdim,
        ) = completed_sizes(sizes, dropout, self._steps())
        if qk_gain and (self._PER_HEAD or not qk_norm):
            raise ValueError("qk_gain needs qk_norm, and the fused form")
        self.qk_gain = qk_gain
        self._add_layers(bias, bias if output_bias is None else output_bias)

    def set_head_gate(self, gate: Tensor | None) -> None:
        """Multiplies each head's output by `gate[h]` before W_O, so 0 switches a head off.

        `gate` is [H] and may require a gradient. It is not a parameter. The state dict has it as
        `head_gate`, and one that has none leaves it as it is.
        """
        if gate is not None and gate.shape != (self.num_heads,):
            raise ValueError(
                f"the head gate must be [H] = [{self.num_heads}], but is {list(gate.shape)}"
            )
        object.__setattr__(self, "head_gate", gate)  # nn.Module would register a Parameter

    def extra_repr(self) -> str:
        grouped = f"num_kv_heads={self.num_kv_heads}, " * (self.num_kv_heads != self.num_heads)
        return f"num_heads={self.num_heads}, {grouped}{super().extra_repr()}"

    def _add_layers(self, bias: bool, output_bias: bool) -> None:
        raise NotImplementedError

    def _biases(self) -> tuple[bool, bool]:
        """The options `bias` and `output_bias`."""
        raise NotImplementedError

    def _gated(self, concatenated: Tensor) -> Tensor:
        """Applies the gate to the heads' outputs side by side, [..., H * d_v]."""
        if self.head_gate is None:
            return concatenated
        return concatenated * self.head_gate.to(concatenated).repeat_interleave(self.d_v)

    def _save_to_state_dict(
        self, destination: dict[str, Any], prefix: str, keep_vars: bool
    ) -> None:
        super()._save_to_state_dict(destination, prefix, keep_vars)
        if (gate := self.head_gate) is not None:
            destination[prefix + "head_gate"] = gate if keep_vars else gate.detach()

    def _load_gate(self, gate: Tensor) -> None:
        """A gate that is being trained stays the tensor that its optimizer holds."""
        own = self.head_gate
        if own is not None and own.requires_grad and own.shape == gate.shape:
            own.detach().copy_(gate.detach())
        else:
            self.set_head_gate(gate.detach().clone())

    def _load_from_state_dict(self, state_dict: dict[str, Any], prefix: str, *rest: Any) -> None:
        """Puts the weights of another layout into this form's own, for the layers to load."""
        if prefix + "head_gate" in state_dict:
            self._load_gate(state_dict.pop(prefix + "head_gate"))
        own = _FIRST_NAMES[self._PER_HEAD]
        if prefix + own not in state_dict and any(prefix + n in state_dict for n in _FIRST_NAMES):
            names = [name.removeprefix(prefix) for name in state_dict if name.startswith(prefix)]
            foreign = {n: state_dict.pop(prefix + n) for n in names if _ANY_LAYOUT.match(n)}
            heads = [self.num_heads, self.num_kv_heads]
            sizes = [self.d_model, *heads, self.d_k, self.d_v, self.kdim, self.vdim]
            converted = operators._in_layout(foreign, sizes, *self._biases(), self._PER_HEAD)
            state_dict.update({prefix + name: tensor for name, tensor in converted.items()})
        super()._load_from_state_dict(state_dict, prefix, *rest)

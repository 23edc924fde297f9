"""All of a stored model but its weights. The C++ library reads and writes it."""

import json
from dataclasses import dataclass
from typing import Any, Literal

from _headwise_launcher import check_program

from headwise._inputs import Pairing
from headwise._operators import operators


@dataclass(frozen=True)
class Options:
    """The `model` of a recipe, as in docs/recipes.md, with each default filled in."""

    task: str
    vocab_size: int
    logit_count: int
    context: int
    layers: int
    heads: int
    kv_heads: int
    width: int
    head_width: int
    mlp_width: int
    window: int
    causal: bool
    positions: Literal["learned", "sinusoidal", "rotary", "alibi", "none"]
    rotary_pairing: Pairing
    rotary_base: float
    rotary_width: int
    rotary_frequencies: list[float]  # in place of the base, if the recipe stretches them
    norm: Literal["layer", "rms"]
    norm_epsilon: float
    mlp: Literal[
        "gelu", "gelu-tanh", "relu", "squared-relu", "swiglu", "geglu", "geglu-tanh", "none"
    ]
    attention: Literal["fused", "per-head"]
    scaled: bool
    qk_norm: bool
    qk_gain: bool
    bias: bool
    qkv_bias: bool
    tied: bool
    dropout: float

    @property
    def is_of_table(self) -> bool:
        return self.task in ("pairs", "labels")


class Description:
    """It holds the C++ object where no exporter looks, and is pickled as the files of a folder."""

    def __init__(self, native: Any) -> None:
        self.native = native
        self.options = Options(**json.loads(native.options()))

    def __getstate__(self) -> dict[str, str]:
        return dict(self.native.files())

    def __setstate__(self, files: dict[str, str]) -> None:
        check_program()
        Description.__init__(self, operators._described_by(files))

    def __deepcopy__(self, memo: object) -> "Description":
        return self  # nothing can change it

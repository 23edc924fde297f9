"""A web page of any model's attention weights."""

import html
import os
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path

import torch
from torch import Tensor

from headwise._operators import operators


@dataclass(frozen=True)
class AttentionPage:
    """One HTML page, which needs no network. As a cell's result it is shown in a notebook."""

    html: str = field(repr=False)

    def save(self, path: str | os.PathLike[str]) -> None:
        Path(path).write_text(self.html, encoding="utf-8")

    def _repr_html_(self) -> str:
        # In a frame of its own, where its styles and script cannot reach the notebook.
        attributes = 'sandbox="allow-scripts" style="width: 100%; height: 56rem; border: 0"'
        return f'<iframe {attributes} srcdoc="{html.escape(self.html)}"></iframe>'


def _of_one_sequence(layer: Tensor) -> Tensor:
    if layer.dim() == 4 and len(layer) != 1:
        raise ValueError(
            f"a page shows one sequence, but a layer's weights are {list(layer.shape)}"
        )
    return layer.reshape(-1, *layer.shape[-2:])


def attention_page(
    weights: Tensor | Sequence[Tensor],
    tokens: Sequence[str],
    *,
    key_tokens: Sequence[str] | None = None,
    title: str = "Attention",
) -> AttentionPage:
    """The page of `headwise inspect`, for any weights.

    `weights` is [L,S], [H,L,S] or [layers,H,L,S]; or it has a tensor [H,L,S] or [1,H,L,S] for each
    layer, as the `attentions` of transformers do. `tokens` label the queries, and the keys too
    unless `key_tokens` do. Raises RuntimeError if the sizes do not agree or a weight is not in
    [0, 1].
    """
    if not isinstance(weights, Tensor):
        if not weights:
            raise ValueError("there are no weights; transformers' sdpa attention gives none")
        weights = torch.stack([_of_one_sequence(layer) for layer in weights])
    return AttentionPage(
        operators._attention_page(weights, list(tokens), list(key_tokens or ()), title)
    )

"""A stored model as an ordinary module, with its tokens, its sampling and its folder."""

import os
from collections.abc import Sequence
from contextlib import ExitStack
from dataclasses import asdict
from functools import partial
from typing import Any, TypeVar

import torch
from _headwise_launcher import check_program
from torch import Tensor

from headwise import _folder, _sampling
from headwise._cache import KeyValueCache
from headwise._description import Description
from headwise._layers import Transformer
from headwise._module import MultiHeadAttention
from headwise._multi_head import MultiHeadBase
from headwise._operators import operators

_Prompt = TypeVar("_Prompt", str, Tensor)
_ALL = 2**63 - 1


def _record(found: list[Tensor], module: MultiHeadBase, inputs: Any, options: Any, _: Any) -> None:
    found.append(module.weights(*inputs[:2], **options))


class LanguageModel(Transformer):
    """What `load` gives. It continues a text, answers an input, or labels it."""

    def __init__(self, description: Description) -> None:
        super().__init__(description.options)
        self._description = description

    def encode(self, text: str, *, answer: bool = False) -> Tensor:
        """[1,L] on the model's device. The answers of a table have tokens of their own."""
        tokens: Tensor = self._description.native.encode(text, answer)
        return tokens.to(next(self.parameters()).device)

    def decode(self, tokens: Tensor | Sequence[int] | int, *, answer: bool | None = None) -> str:
        """The text of one token, or of [L] or [1,L].

        A model of a table must be told whether they are an `answer`, unless they are a whole input.
        """
        row = torch.as_tensor(tokens)
        if row.dim() > 1 and row.shape[:-1] != (1,):
            raise ValueError(f"decode takes one sequence, but got {list(row.shape)}")
        numbers = row.flatten().tolist()
        is_an_input = len(numbers) > 1 and numbers[0] == 0
        if answer is None and self.options.is_of_table and not is_an_input:
            raise ValueError("inputs and answers have different tokens; pass answer=True or False")
        return str(self._description.native.decode(numbers, bool(answer)))

    def make_cache(self, batch: int, capacity: int | None = None) -> KeyValueCache:
        """For `cache=`. It starts with room for `capacity` tokens, by default the whole context."""
        o = self.options
        if not self._can_cache():
            raise ValueError("only a causal model of a text, with fused attention, has a cache")
        room = o.context if capacity is None else capacity
        caches = (x.make_cache(batch, room, window=o.window or None) for x in self._attentions())
        return KeyValueCache(cache._of_one_module() for cache in caches)

    def _attentions(self) -> list[Any]:
        return [block.attention for block in self.blocks]

    def _can_cache(self) -> bool:
        is_fused = all(isinstance(x, MultiHeadAttention) for x in self._attentions())
        return is_fused and self.options.causal and not self.options.is_of_table

    def attention_weights(
        self, tokens: Tensor, key_mask: Tensor | None = None, answer: Tensor | None = None
    ) -> list[Tensor]:
        """[B,H,L,S] for each layer; then for a decoder's layers, and for its cross-attention."""
        own: list[Tensor] = []
        cross: list[Tensor] = []
        with ExitStack() as hooks:
            for name, module in self.named_modules():
                if isinstance(module, MultiHeadBase):
                    hook = partial(_record, cross if ".cross_attention" in name else own)
                    hooks.enter_context(module.register_forward_hook(hook, with_kwargs=True))
            self(tokens, key_mask, answer)
        return own + cross

    def generate(
        self,
        prompt: _Prompt,
        tokens: int | None = None,
        *,
        temperature: float | None = None,
        top_k: int = 0,
        top_p: float = 1.0,
        seed: int | None = None,
    ) -> _Prompt:
        """The prompt with its continuation, or a table's answer alone: as text, or as [B,*].

        It writes 200 tokens of a text, or a whole answer. An answer is greedy unless one of the
        keywords is given. Every token is a call of the model, so hooks and edits act on it.
        """
        o, native = self.options, self._description.native
        ends = native.end_tokens()
        if temperature is None:
            temperature = float(o.task == "text" or (top_k, top_p, seed) != (0, 1.0, None))
        draw = _sampling.sampler(temperature, top_k, top_p, seed)
        make_cache = self.make_cache if self._can_cache() else None
        usual = 200 if o.task == "text" else _ALL
        count = usual if tokens is None else tokens
        if isinstance(prompt, Tensor):
            if tokens is None and o.task != "text" and not o.is_of_table:
                count = native.prepare_prompt(self.decode(prompt[0]))[1]
            new = _sampling.written(self, o, prompt, count, draw, ends, make_cache)
            return new if o.is_of_table else torch.cat([prompt, new], 1)
        text, most = native.prepare_prompt(prompt)
        new = _sampling.written(
            self, o, self.encode(text), min(count, most), draw, ends, make_cache
        )
        added = self.decode([x for x in new[0].tolist() if x not in ends], answer=True)
        return added if o.is_of_table else str(text) + added

    def save(self, folder: str | os.PathLike[str]) -> None:
        """Writes a folder that the program and `load` open. Hooks are not saved.

        Raises ValueError for an edit that neither the weights nor a recipe can express.
        """
        edited = _folder.edited_options(self)
        with torch.device("meta"):
            _folder.check_is_as_described(self, Transformer(edited))
        before = asdict(self._description.options)
        edits = {f"model.{k}": str(v).lower() for k, v in asdict(edited).items() if v != before[k]}
        self._description.native.save(os.fspath(folder), _folder.stored_weights(self), edits)


def load(folder: str | os.PathLike[str]) -> LanguageModel:
    """Opens whatever the program opens: on the CPU, in float32 and in evaluation mode."""
    check_program()
    native, weights = operators._load_model(os.fspath(folder))
    with torch.device("meta"):  # which draws no random weights
        model = LanguageModel(Description(native))
    _folder.fill(model, weights)
    return model.eval()

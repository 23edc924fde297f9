"""From the masks of transformers to headwise's options, so that no L x S tensor is built.

transformers describes a mask by a function of the indices, which it composes from a few pieces.
A function that is wholly made of pieces known here becomes options; any other becomes the mask
that eager attention would get.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.utils._pytree import tree_map_only
from transformers import masking_utils

from headwise._functions import AttentionOptions

_PROPERTIES = ("shape", "ndim", "dtype", "device", "layout", "is_cuda", "requires_grad")
_READS_NO_VALUE = {
    *(getattr(Tensor, name).__get__ for name in _PROPERTIES),
    *(Tensor.size, Tensor.dim, Tensor.is_floating_point),
}


class LazyMask(Tensor):
    """Carries options from a model's top to its attention, in the guise of a [B,1,L,S] mask.

    Some models compute with their mask. Anything that reads this one gets the real mask in its
    place and may change it, so from then on attention uses the real mask too.
    """

    _options: AttentionOptions
    _build: Callable[[], Tensor]
    _dense: Tensor | None = None

    @staticmethod
    def of(options: AttentionOptions, like: Tensor, build: Callable[[], Tensor]) -> "LazyMask":
        mask = like.as_subclass(LazyMask)
        mask._options, mask._build = options, build
        return mask

    def dense(self) -> Tensor:
        if self._dense is None:
            self._dense = self._build()
        return self._dense

    def options_for(self, batch: int, queries: int, keys: int) -> AttentionOptions | None:
        fits = self._dense is None and self.shape == (batch, 1, queries, keys)
        return self._options.copy() if fits else None

    @classmethod
    def __torch_function__(
        cls, function: Any, types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        if function in _READS_NO_VALUE:
            with torch._C.DisableTorchFunctionSubclass():
                return function(*args, **kwargs or {})
        args, kwargs = tree_map_only(LazyMask, LazyMask.dense, (args, kwargs or {}))
        return function(*args, **kwargs)


def _arguments(function: Any, factory: str, *names: str) -> list[Any] | None:
    """What was given for `names` to that factory of transformers, if it made `function`."""
    made = getattr(getattr(masking_utils, factory, None), "__code__", None)
    code = getattr(function, "__code__", None)
    if made is None or code is None or code not in made.co_consts:
        return None
    cells = dict(zip(code.co_freevars, function.__closure__ or (), strict=True))
    return [cells[name].cell_contents for name in names] if set(cells) == set(names) else None


def _indices(tokens: range, like: Tensor) -> Tensor:
    return torch.arange(tokens.start, tokens.stop, device=like.device)


class _Pieces:
    """The conditions that a key must meet, all of them, to be visible."""

    def __init__(self, function: Any) -> None:
        self.causal = False
        self.reach_back: list[int] = []  # windows that hide only earlier keys
        self.windows: list[int] = []
        self.segments: list[Tensor] = []
        self.positions: list[Tensor] = []  # stand in for the indices in some conditions
        self.chunks: list[list[Any]] = []  # the size, and each sequence's left padding
        self.known = self._add(function)

    def _add(self, function: Any, remapped: bool = False) -> bool:
        if parts := _arguments(function, "and_masks", "mask_functions"):
            return all(self._add(part, remapped) for part in parts[0])
        factory = "remap_positions_for_packed_sequence"
        if not remapped and (
            found := _arguments(function, factory, "mask_function", "position_ids")
        ):
            self.positions.append(found[1])
            return self._add(found[0], remapped=True)
        if function is masking_utils.causal_mask_function:
            self.causal = True
        elif size := _arguments(function, "sliding_window_overlay", "sliding_window"):
            self.reach_back.append(size[0])
        elif size := _arguments(function, "sliding_window_bidirectional_overlay", "sliding_window"):
            self.windows.append(size[0] + 1)  # theirs includes its ends
        elif ids := _arguments(function, "packed_sequence_mask_function", "packed_sequence_mask"):
            self.segments.append(ids[0])
            return not remapped
        elif chunks := _arguments(function, "chunked_overlay", "chunk_size", "left_padding"):
            self.chunks.append(chunks)
            return not remapped
        else:
            return function is masking_utils.bidirectional_mask_function
        return True

    def options(self, batch: int, queries: range, keys: range) -> AttentionOptions | None:
        windows = self.windows + self.reach_back
        if not self.known or (self.reach_back and not self.causal) or min(windows, default=1) < 1:
            return None
        options: AttentionOptions = {"causal": self.causal, "window": min(windows, default=None)}
        if self.segments or self.positions:
            if len(self.segments) != 1 or queries != keys or keys.start != 0:
                return None
            options["segments"] = self.segments[0].expand(batch, -1)
            if not all(self._count_up_in_each_segment(each) for each in self.positions):
                return None
        for size, left_padding in self.chunks:
            if "segments" in options:
                return None
            options["query_segments"], options["segments"] = (
                (_indices(each, left_padding) - left_padding[:batch, None]) // size
                for each in (queries, keys)
            )
        return options

    def _count_up_in_each_segment(self, positions: Tensor) -> bool:
        """If so, two tokens of a segment are as far apart by position as by index."""
        next_segment = self.segments[0].diff()
        return bool(((next_segment > 0) | ((next_segment == 0) & (positions.diff() == 1))).all())


def _own_blocks(ids: Tensor) -> Tensor | None:
    """[B,T,2]: the range of each token's block, which is empty for -1. None if one is in pieces."""
    begins = ids.diff(prepend=ids[:, :1] - 1) != 0
    firsts = torch.where(begins, ids, -1).sort().values
    if ((firsts.diff() == 0) & (firsts[:, 1:] >= 0)).any():
        return None
    runs = begins.cumsum(1)
    edges = [torch.searchsorted(runs, runs, right=right) for right in (False, True)]
    return torch.stack(edges, -1) * (ids >= 0)[..., None]


def _as_options(function: Any, batch: int, queries: range, keys: range) -> AttentionOptions | None:
    """Beside the pieces, it knows a causal text in which each image also sees all of itself."""
    (parts,) = _arguments(function, "or_masks", "mask_functions") or [()]
    found = len(parts) == 2 and _arguments(parts[1], "blockwise_overlay", "block_sequence_ids")
    if not found:
        return _Pieces(function).options(batch, queries, keys)
    text, ids = _Pieces(parts[0]).options(batch, queries, keys), found[0][:batch]
    blocks = _own_blocks(ids) if ids.shape[1] >= max(queries.stop, keys.stop) else None
    if text is None or not text["causal"] or "segments" in text or blocks is None:
        return None
    ends = _indices(queries, ids) + 1
    band = torch.stack([ends - (text["window"] or queries.stop), ends], -1).expand(batch, -1, -1)
    ranges = torch.stack([band, blocks[:, queries.start : queries.stop]], 2) - keys.start
    return {"key_ranges": ranges[:, None]}


def make_mask(
    batch_size: int,
    q_length: int,
    kv_length: int,
    q_offset: int | Tensor = 0,
    kv_offset: int = 0,
    mask_function: Any = masking_utils.causal_mask_function,
    attention_mask: Tensor | None = None,
    dtype: torch.dtype = torch.float32,
    device: torch.device | str = "cpu",
    **others: Any,
) -> Tensor:
    """Takes what `masking_utils.eager_mask` takes, and stands for what it gives."""
    others["allow_is_bidirectional_skip"] = False  # without a mask, attention may be causal
    others.update(mask_function=mask_function, attention_mask=attention_mask, device=device)
    others.update(q_offset=q_offset, kv_offset=kv_offset, dtype=dtype)

    def build() -> Tensor:
        return masking_utils.eager_mask(batch_size, q_length, kv_length, **others)

    # A compiler cannot look into a function, and a static cache keeps its offset on the device.
    traced = torch.compiler.is_compiling() or torch.jit.is_tracing()  # type: ignore[attr-defined,no-untyped-call]
    if (
        traced
        or isinstance(q_offset, Tensor)
        or (attention_mask is not None and attention_mask.dim() != 2)
    ):
        return build()

    queries, keys = range(q_offset, q_offset + q_length), range(kv_offset, kv_offset + kv_length)
    options = _as_options(mask_function, batch_size, queries, keys)
    if options is None:
        return build()
    options["query_offset"] = q_offset - kv_offset
    real = masking_utils.prepare_padding_mask(attention_mask, kv_length, kv_offset)
    if real is not None:
        options["key_mask"] = real[:batch_size, kv_offset : kv_offset + kv_length].bool()
    # Were anything to read past the guise, it would find NaN.
    guise = torch.full((), torch.nan, dtype=dtype, device=device)
    return LazyMask.of(options, guise.expand(batch_size, 1, q_length, kv_length), build)

"""The C++ library's key/value cache. docs/decoding.md describes it."""

from collections.abc import Iterable, Sequence
from typing import Any

import torch
from torch import Tensor

from headwise._operators import operators


class KeyValueCache:
    """The keys and values of the tokens seen so far, in one module or in each layer of a model.

    It comes from `make_cache`. A method that raises leaves it as it was.
    """

    def __init__(self, natives: Iterable[Any]) -> None:
        self._natives = list(natives)

    @property
    def layers(self) -> list["KeyValueCache"]:
        """Each layer's part of a model's cache."""
        return [KeyValueCache([native]) for native in self._natives]

    def length(self) -> int:
        """The tokens seen, padding included."""
        return int(self._natives[0].length())

    def capacity(self) -> int:
        return int(self._natives[0].capacity())

    def real_lengths(self) -> Tensor:
        """[B]: the real tokens of each sequence, which is the position of its next one."""
        return torch.as_tensor(self._natives[0].real_lengths())

    def keys(self) -> Tensor:
        """A view [B,G,tokens,D] of one module's keys, valid until the next call."""
        return torch.as_tensor(self._of_one_module().keys())

    def values(self) -> Tensor:
        return torch.as_tensor(self._of_one_module().values())

    def select(self, rows: Tensor | Sequence[int]) -> None:
        """Goes on with these sequences, which may reorder, repeat or leave out any."""
        for native in self._natives:
            native.select(torch.as_tensor(rows))

    def truncate(self, length: int | Tensor | Sequence[int]) -> None:
        """Rolls back to a number of tokens, as `length()` counts them, or to one for each row.

        Shorter rows then get padding before them.
        """
        lengths = torch.as_tensor(length)
        for native in self._natives:
            native.truncate_each(lengths) if lengths.dim() else native.truncate(lengths.item())

    def clear(self) -> None:
        self.truncate(0)

    def clone(self) -> "KeyValueCache":
        return KeyValueCache(native.clone() for native in self._natives)

    def __deepcopy__(self, memo: object) -> "KeyValueCache":
        return self.clone()

    def _of_one_module(self) -> Any:
        if len(self._natives) != 1:
            raise ValueError(
                f"this cache has {len(self._natives)} layers; take one of its `layers`"
            )
        return self._natives[0]

    @torch._disable_dynamo  # type: ignore[attr-defined]
    def _attend(self, q: Tensor, k: Tensor, v: Tensor | None, **options: Any) -> Tensor:
        given = {name: value for name, value in options.items() if value is not None}
        result: Tensor = operators._attend_through(q, k, v, **given, cache=self._of_one_module())
        return result


def check_distances_hold(
    cache: KeyValueCache | None, real: Tensor | None, is_in_order: bool
) -> None:
    """For a model with a window or ALiBi, which go by distances among the keys."""
    if not is_in_order:
        raise ValueError("a model with a window or ALiBi takes no positions or key_ranges")
    if cache is not None and real is not None:
        has_begun = cache.real_lengths()[:, None] + real.cumsum(1) > 0
        if (has_begun & ~real & real.any(1, keepdim=True)).any():
            raise ValueError("with a window or ALiBi, a row cannot have padding between its tokens")

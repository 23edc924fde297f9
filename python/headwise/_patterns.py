"""Builders of `key_ranges` and `relative_bias`. docs/patterns.md draws each pattern."""

from collections.abc import Sequence

import torch
from torch import Tensor
from torch.types import Device

from headwise._operators import operators


def _device(given: Device) -> torch.device:
    return torch.get_default_device() if given is None else torch.device(given)


def prefix_lm_ranges(length: int, prefix_lengths: Tensor | Sequence[int] | int) -> Tensor:
    """Causal attention in which each sequence's prefix also sees all of itself."""
    ranges: Tensor = operators._prefix_lm_ranges(length, torch.as_tensor(prefix_lengths))
    return ranges


def window_ranges(length: int, window: int, global_tokens: int, device: Device = None) -> Tensor:
    """Token i sees token j if abs(i - j) < window, or either is among the first `global_tokens`."""
    ranges: Tensor = operators._window_ranges(length, window, global_tokens, _device(device))
    return ranges


def neighbourhood_ranges(height: int, width: int, size: int, device: Device = None) -> Tensor:
    """Each cell of an image, counted row by row, sees the nearest `size` x `size` cells."""
    ranges: Tensor = operators._neighbourhood_ranges(height, width, size, _device(device))
    return ranges


def tree_ranges(parents: Sequence[int], prefix: int = 0, device: Device = None) -> Tensor:
    """Each node sees `prefix` keys, its ancestors and itself. A root's parent is -1."""
    ranges: Tensor = operators._tree_ranges(list(parents), prefix, _device(device))
    return ranges


def block_ranges(blocks: Tensor, block_size: int) -> Tensor:
    """From a bool mask of blocks: [rows, columns], or 4-D with B and H before those."""
    ranges: Tensor = operators._block_ranges(blocks, block_size)
    return ranges


def t5_relative_bias(weight: Tensor, bidirectional: bool, max_distance: int = 128) -> Tensor:
    """A `relative_bias` from T5's learned `weight` [buckets, H], to which gradients flow."""
    table: Tensor = operators._t5_relative_bias(weight, bidirectional, max_distance)
    return table

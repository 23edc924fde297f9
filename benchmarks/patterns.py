"""`key_ranges` and `relative_bias`, beside the dense call and peers. Run with scripts/python."""

import argparse
import functools
import random
from collections.abc import Callable
from typing import Any

import headwise
import torch
from package_peers import Work, median_seconds, peak_megabytes
from torch import Tensor
from torch.nn.attention.flex_attention import create_block_mask, flex_attention
from torch.nn.functional import scaled_dot_product_attention

HEADS, WIDTH, BLOCK = 4, 64, 128


def drafts(length: int) -> list[int]:
    """The parents in a tree whose branches are chains of a block's length."""
    draw = random.Random(0)
    return [draw.randrange(-1, i) if i % BLOCK == 0 else i - 1 for i in range(length)]


def sparse_blocks(length: int) -> Tensor:
    count = length // BLOCK
    chosen = torch.rand(count, count, generator=torch.Generator().manual_seed(0)) < 0.125
    return headwise.block_ranges(chosen | torch.eye(count, dtype=torch.bool), BLOCK)


PATTERNS: dict[str, Callable[[int], Tensor]] = {
    "prefix-LM": lambda length: headwise.prefix_lm_ranges(length, length // 4),
    "window": lambda length: headwise.window_ranges(length, 128, 16),
    "narrow window": lambda length: headwise.window_ranges(length, 65, 0),
    "neighbourhood": lambda length: headwise.neighbourhood_ranges(length // 64, 64, 9),
    "tree": lambda length: headwise.tree_ranges(drafts(length)),
    "blocks": sparse_blocks,
}


def inputs_of(length: int) -> list[Tensor]:
    return [torch.randn(1, length, HEADS, WIDTH).transpose(1, 2).requires_grad_() for _ in "qkv"]


def both_passes(attend: Callable[..., Tensor], inputs: list[Tensor], **options: Any) -> None:
    output = attend(*inputs, **options)
    leaves = [*inputs, *filter(_trains, options.values())]
    torch.autograd.backward(output, output.detach(), inputs=leaves)
    for x in inputs:
        x.grad = None


def _trains(option: object) -> bool:
    return isinstance(option, Tensor) and option.requires_grad


def time_pattern(name: str, inputs: list[Tensor]) -> None:
    length = inputs[0].shape[2]
    ranges, keys = PATTERNS[name](length), torch.arange(length)
    mask = torch.zeros(length, length, dtype=torch.bool)
    for begins, ends in ranges[0, 0, :, :, :, None].permute(1, 2, 0, 3):
        mask |= (begins <= keys) & (keys < ends)
    train = functools.partial(functools.partial, both_passes, inputs=inputs)
    ours, dense, theirs = median_seconds(
        [
            train(headwise.attention, key_ranges=ranges),
            train(headwise.attention),
            train(scaled_dot_product_attention, attn_mask=mask),
        ],
        9,
    )

    blocks = create_block_mask(lambda b, h, i, j: mask[i, j], 1, 1, length, length, "cpu")
    q, k, v = (x.detach() for x in inputs)
    forwards: list[Work] = [
        functools.partial(headwise.attention, q, k, v, key_ranges=ranges),
        functools.partial(torch.compile(flex_attention), q, k, v, block_mask=blocks),
    ]
    torch.testing.assert_close(*(work() for work in forwards))
    forward, flex = median_seconds(forwards, 9)
    share = mask.float().mean().item()
    print(
        f"{name}: share {share:.3f}; both passes {1000 * ours:.1f} ms, {ours / dense / share:.2f} "
        f"of that share of the dense time, {theirs / ours:.1f}x LibTorch; "
        f"forward {1000 * forward:.1f} ms, {flex / forward:.1f}x FlexAttention"
    )


def times() -> None:
    """Each pattern at 4,096 tokens, and what a trained relative bias adds to the dense call."""
    inputs = inputs_of(4096)
    for name in PATTERNS:
        time_pattern(name, inputs)
    table = torch.randn(HEADS, 257, requires_grad=True)
    train = functools.partial(both_passes, headwise.attention, inputs)
    biased, dense = median_seconds([functools.partial(train, relative_bias=table), train], 9)
    print(f"relative bias: {biased / dense:.2f} of the dense time")


def prepare_training(name: str, length: int) -> Work:
    both_passes(headwise.attention, inputs_of(BLOCK))  # which starts the threads
    inputs, table = inputs_of(length), torch.randn(HEADS, 257, requires_grad=True)
    return lambda: both_passes(
        headwise.attention, inputs, key_ranges=PATTERNS[name](length), relative_bias=table
    )


def memory() -> None:
    """Building each pattern and training with it and a relative bias, at 16,384 tokens."""
    results = 4 * 16384 * HEADS * WIDTH * 4 / 1e6
    for name in PATTERNS:
        peak = peak_megabytes(functools.partial(prepare_training, name, 16384))
        print(f"{name}: {peak - results:.0f} MB beyond the inputs, output and gradients")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("measure", choices=["times", "memory"])
    {"times": times, "memory": memory}[parser.parse_args().measure]()

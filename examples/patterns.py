"""Draws each pattern of docs/patterns.md, from the weights that attention gives under it."""

import headwise
import torch

blocks = torch.tensor([[1, 0, 0, 0], [1, 1, 0, 0], [0, 0, 1, 0], [1, 0, 1, 1]]).bool()
patterns = {
    "prefix-LM": headwise.prefix_lm_ranges(12, prefix_lengths=5),
    "window": headwise.window_ranges(12, window=3, global_tokens=1),
    "neighbourhood": headwise.neighbourhood_ranges(height=3, width=4, size=3),
    "tree": headwise.tree_ranges([-1, 0, 0, 1, 1, 2, 2, 3, 4, 4, 6, 6]),
    "blocks": headwise.block_ranges(blocks, block_size=3),
}

x = torch.zeros(1, 1, 12, 8)
seen = [headwise.attention_weights(x, x, key_ranges=each)[0, 0] > 0 for each in patterns.values()]
print("".join(name.ljust(16) for name in patterns).rstrip())
for rows in zip(*seen, strict=True):
    print("    ".join("".join("#" if key else "." for key in row) for row in rows))

"""The builders of patterns, against their definitions and transformers' T5."""

import itertools
import random
import sys

import pytest
from conftest import ROOT, run, torchrun

torch = pytest.importorskip("torch")
import headwise  # noqa: E402
from transformers.models.t5.modeling_t5 import T5Attention  # noqa: E402


def dense(ranges, keys):
    (begins, ends), j = ranges[..., None].unbind(4), torch.arange(keys)
    return ((begins <= j) & (j < ends)).any(3)


def assert_shows(ranges, queries, keys, sees):
    expected = [[bool(sees(i, j)) for j in range(keys)] for i in range(queries)]
    assert dense(ranges, keys)[-1, -1].tolist() == expected


def test_each_builder_gives_its_definition():
    for n, a, b in itertools.product([1, 6], [0, 2, 9], [1, 3, 99]):
        ranges = headwise.prefix_lm_ranges(n, [b, a])
        assert_shows(ranges, n, n, lambda i, j, a=a: j <= i or j < a)
        ranges = headwise.window_ranges(n, b, a)
        assert_shows(ranges, n, n, lambda i, j, a=a, b=b: abs(i - j) < b or min(i, j) < a)

    def is_near(own, other, side):
        return other in sorted(range(side), key=lambda each: abs(each - own))[:3]

    ranges = headwise.neighbourhood_ranges(4, 6, 3)
    assert_shows(
        ranges, 24, 24, lambda i, j: is_near(i // 6, j // 6, 4) and is_near(i % 6, j % 6, 6)
    )

    draw = random.Random(0)
    parents = [draw.randint(max(-1, node - 4), node - 1) for node in range(30)]

    def descends(i, j):
        return i == j or (i > j and descends(parents[i], j))

    assert_shows(headwise.tree_ranges(parents, 3), 30, 33, lambda i, j: j < 3 or descends(i, j - 3))
    assert headwise.tree_ranges(range(-1, 99), 7).shape == (1, 1, 100, 1, 2)

    torch.manual_seed(0)
    for columns, share in itertools.product([1, 4, 7], [0, 0.5, 1]):
        blocks = torch.rand(2, 3, 5, columns) < share
        expected = blocks.repeat_interleave(2, 2).repeat_interleave(2, 3)
        unread = torch.vmap(headwise.block_ranges, (0, None))(blocks[None], 2)[0]  # as on a GPU
        for ranges in (headwise.block_ranges(blocks, 2), unread):
            assert dense(ranges, 2 * columns).equal(expected)


@pytest.mark.parametrize("bidirectional", [False, True])
@pytest.mark.parametrize(("buckets", "distance"), [(32, 128), (10, 23)])
def test_the_table_of_t5_gives_its_bias_and_its_gradient(bidirectional, buckets, distance):
    torch.manual_seed(0)
    weight, x = torch.randn(buckets, 2, requires_grad=True), torch.randn(1, 2, 300, 4)
    ahead = torch.arange(300) - torch.arange(300)[:, None]
    bias = weight[T5Attention._relative_position_bucket(ahead, bidirectional, buckets, distance)]
    table = headwise.t5_relative_bias(weight, bidirectional, distance)
    theirs = (x @ x.mT + bias.permute(2, 0, 1)).softmax(-1) @ x
    ours = headwise.attention(x, x, x, scale=1, relative_bias=table)
    results = [(y, *torch.autograd.grad(y.square().mean(), weight)) for y in (ours, theirs)]
    torch.testing.assert_close(*results)


def test_long_patterns_and_an_expanded_bias_train_in_little_memory():
    code = """if True:
        import headwise, torch
        peak = lambda: int(open("/proc/self/status").read().split("VmHWM:")[1].split()[0]) >> 10
        def train(n, backend):
            x, of_keys = (torch.randn(1, 2, *shape).requires_grad_() for shape in ((n, 8), (1, n)))
            options = {"key_ranges": headwise.window_ranges(n, 64, 0), "backend": backend}
            options["relative_bias"] = torch.randn(2, 257, requires_grad=True)
            options["bias"] = of_keys.expand(1, 2, n, n)
            options["mask"] = torch.ones(n, dtype=torch.bool).expand(n, n)
            sum(y.sum() for y in headwise.attention_with_lse(x, x, x, **options)).backward()
        for n in (600, 16384):
            before = peak()
            train(n, "flash"), train(n, "torch")
        print(peak() - before)"""
    assert int(run(sys.executable, "-c", code)) < 64  # one dense bias is 2,048 MiB


def test_the_docs_draw_what_attention_does():
    drawing = run(sys.executable, ROOT / "examples/patterns.py")
    assert drawing.count("\n") == 13 and drawing in (ROOT / "docs/patterns.md").read_text()


def test_keys_split_among_ranks_give_the_gradients_of_one_call():
    printed = torchrun(ROOT / "examples/split_keys.py")
    assert printed.count("those of one call") == 2

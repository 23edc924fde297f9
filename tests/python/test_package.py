"""The Python package, against PyTorch and against the C++ module."""

import math
import os
import shutil
import socket
import subprocess
import sys
from pathlib import Path

import pytest
from conftest import ROOT, run

torch = pytest.importorskip("torch")
import headwise  # noqa: E402
from test_against_pytorch import assert_close, run_module  # noqa: E402
from torch.nn.functional import scaled_dot_product_attention as pytorch_attention  # noqa: E402
from torch.utils.checkpoint import checkpoint  # noqa: E402


def trainable(*shapes):
    torch.manual_seed(0)
    return [torch.randn(shape, requires_grad=True) for shape in shapes]


def with_gradients(output, inputs):
    return [output, *torch.autograd.grad(output.square().sum(), inputs)]


@pytest.mark.parametrize("backend", [None, "reference", "flash", "torch"])
def test_every_option_is_a_keyword(backend):
    q, k, v, bias, sinks = inputs = trainable((2, 4, 9, 8), (2, 2, 9, 8), (2, 2, 9, 3), (9, 9), 4)
    mask, real, alibi = torch.rand(9, 9) > 0.2, torch.rand(2, 9) > 0.2, torch.rand(4)
    segments = (torch.arange(9) // 6).expand(2, 9)
    options = dict(scale=0.3, causal=True, query_offset=1, window=4, softcap=2.0, dropout=None)
    options.update(mask=mask, key_mask=real, segments=segments, bias=bias, alibi=alibi, sinks=sinks)

    back = torch.arange(1, 10)[:, None] - torch.arange(9)
    visible = (back >= 0) & (back < 4) & mask & real[:, None, None]
    visible &= segments[0, :, None] == segments[0]
    scores = 2 * (0.3 * q @ k.repeat_interleave(2, 1).mT / 2).tanh()
    scores = (scores + bias - alibi[:, None, None] * back.abs()).masked_fill(~visible, -math.inf)
    weights = scores.exp() / (scores.exp().sum(-1, True) + sinks.exp()[:, None, None])

    assert_close(headwise.attention_weights(q, k, **options, backend=backend), weights)
    assert_close(
        with_gradients(headwise.attention(q, k, v, **options, backend=backend), inputs),
        with_gradients(weights @ v.repeat_interleave(2, 1), inputs),
    )


def test_mistakes_are_named():
    (x,) = trainable((3, 4))
    with pytest.raises(TypeError, match="is_causal"):
        headwise.attention(x, x, x, is_causal=True)
    with pytest.raises(RuntimeError, match="same width"):
        headwise.attention(x.T, x, x)


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"num_heads": 5}, "must divide"),
        ({"rotary": "halves"}, "'split-halves'"),
        ({"rotary": "adjacent", "d_k": 3}, "even d_k"),
        ({"rotary_base": 500}, "needs rotary"),
        ({"rotary": "adjacent", "rotary_base": 0}, "positive"),
    ],
)
def test_a_module_that_could_not_run_is_not_built(options, cause):
    with pytest.raises(ValueError, match=cause):
        headwise.MultiHeadAttention(**{"d_model": 12, "num_heads": 3, **options})


@pytest.mark.parametrize(
    ("shapes", "mask", "options"),
    [
        ([(2, 3, 5, 8), (2, 3, 7, 8), (2, 3, 7, 4)], None, {"is_causal": True}),
        ([(7, 8), (5, 8), (5, 8)], None, {"is_causal": True, "scale": 0.1}),
        ([(3, 5, 8), (7, 8), (1, 7, 8)], (3, 5, 7), {}),
        ([(3, 3, 5, 8), (3, 3, 7, 8), (3, 3, 7, 8)], (3, 5, 7), {}),
        ([(2, 1, 5, 8), (1, 3, 7, 8), (3, 7, 8)], (2, 1, 1, 7), {}),
        ([(2, 3, 4, 5, 8), (3, 1, 7, 8), (2, 1, 4, 7, 8)], (3, 1, 5, 7), {}),
        ([(2, 6, 5, 8), (2, 2, 7, 8), (2, 3, 7, 8)], (5, 7), {"enable_gqa": True}),
        ([(2, 3, 5, 8), (2, 3, 7, 8), (2, 3, 7, 8)], None, {"dropout_p": 1.0}),
    ],
)
def test_the_drop_in_means_what_pytorch_means(shapes, mask, options):
    inputs = trainable(*shapes)
    for attn_mask in [None] if mask is None else [torch.randn(mask), torch.rand(mask) > 0.6]:
        ours = headwise.scaled_dot_product_attention(*inputs, attn_mask, **options)
        theirs = pytorch_attention(*inputs, attn_mask, **options)
        torch.testing.assert_close(
            with_gradients(ours, inputs), with_gradients(theirs, inputs), rtol=1e-5, atol=1e-5
        )


def test_the_modules_weights_suit_the_cpp_module(tmp_path):
    query, key, value = trainable((2, 5, 12), (2, 7, 6), (2, 7, 9))
    module = headwise.MultiHeadAttention(12, 3, kdim=6, vdim=9)
    options = {"mask": torch.rand(2, 5, 7) > 0.3, "key_mask": torch.rand(2, 7) > 0.3}
    inputs = {"query": query, "key": key, "value": value, **options}
    results, _ = run_module("fused", tmp_path, module.state_dict(), inputs, 3, True)
    assert_close(module(query, key, value, **options), results["output"])
    assert_close(module.weights(query, key, **options), results["weights"])


def test_the_module_loads_a_layer_that_cpp_trained(story_model):
    import baseline
    from safetensors.torch import load_file

    state = load_file(story_model / "model.safetensors")
    prefix = "blocks.0.attention."
    module = headwise.MultiHeadAttention(64, 4, bias=False, rotary="adjacent", qk_norm=True)
    module.load_state_dict({n.removeprefix(prefix): t for n, t in state.items() if prefix in n})
    options = baseline.ModelOptions(width=64, positions="rotary", qk_norm=True)
    twin = baseline.Block(options, pytorch_attention)
    twin.qkv.weight.data = baseline.packed(state)["blocks.0.qkv.weight"]
    twin.out.weight.data = state[prefix + "W_o.weight"]
    (x,) = trainable((2, 9, 64))
    assert_close(module(x, causal=True), twin.attention(x, None))
    assert_close(module(x[0], causal=True), twin.attention(x, None)[0])


def test_the_operators_pass_opcheck():
    q, k, v, bias, sinks = trainable((2, 4, 5, 8), (2, 2, 7, 8), (2, 2, 7, 3), (5, 7), 4)
    operators = torch.ops.headwise
    for operator in (operators.attention, operators._forward):
        torch.library.opcheck(operator, (q, k, v, bias, sinks), {"causal": True, "window": 3})
        torch.library.opcheck(operator, (q, k))
    inputs = q.detach(), k.detach(), v.detach()
    extras = {"grad_out": torch.randn(2, 4, 5, 3), "wanted": [0, 2]}
    torch.library.opcheck(operators._backward, inputs, extras)


def test_autocast_checkpointing_and_second_derivatives():
    module = headwise.MultiHeadAttention(16, 2, dropout=0.3, rotary="adjacent")
    (x,) = trainable((2, 9, 16))
    runs = []
    for call in (module, lambda x: checkpoint(module, x, use_reentrant=False)):
        torch.manual_seed(1)
        runs.append(with_gradients(call(x), [x, *module.parameters()]))
    assert_close(runs[0], runs[1], 0)
    with torch.autocast("cpu", torch.bfloat16):
        assert headwise.attention(x, x, x).dtype == torch.bfloat16
    assert torch.autograd.gradgradcheck(headwise.attention, [x[:1, :3, :2].double()] * 3)


def test_compiling_keeps_results_and_dropouts_gradient():
    module = headwise.MultiHeadAttention(16, 4, num_kv_heads=2, rotary="split-halves")

    def model(x, bias):
        y = module(x, causal=True, bias=bias)
        return headwise.scaled_dot_product_attention(y, y, y, is_causal=True)

    compiled = torch.compile(model, fullgraph=True, dynamic=True)
    for length in (9, 13):
        inputs = trainable((2, length, 16), (length, length))
        assert_close(
            with_gradients(compiled(*inputs), inputs), with_gradients(model(*inputs), inputs)
        )

    # With V = I the output is the dropped weights, and V's gradient must be their column sums.
    v = torch.eye(8, requires_grad=True)
    output = torch.compile(headwise.attention, fullgraph=True)(
        v.detach(), v.detach(), v, dropout=0.5
    )
    output.sum().backward()
    assert 10 < (output == 0).sum() < 54
    assert_close(v.grad[:, 0], output.sum(0))


def test_two_processes_give_the_gradients_of_one(tmp_path):
    import distributed_step

    with socket.socket() as finder:
        finder.bind(("127.0.0.1", 0))
        port = finder.getsockname()[1]
    launcher = ["-m", "torch.distributed.run", "--nproc-per-node=2", "--master-addr=127.0.0.1"]
    script = [f"--master-port={port}", distributed_step.__file__, tmp_path / "gradients"]
    run(sys.executable, *launcher, *script, env={**os.environ, "GLOO_SOCKET_IFNAME": "lo"})
    module, batch = distributed_step.module_and_batch()
    assert_close(
        torch.load(tmp_path / "gradients"), distributed_step.gradients(module, batch), 1e-7
    )


def test_another_torch_is_refused_in_words(tmp_path):
    copy = shutil.copytree(Path(headwise.__file__).parent, tmp_path / "headwise")
    (copy / "torch_version.txt").write_text("2.0.0")
    command = [sys.executable, "-c", "import headwise"]
    result = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True)
    assert "ImportError: headwise was built for torch 2.0.0" in result.stderr


def test_the_example_learns():
    assert float(run(sys.executable, ROOT / "examples/train_one_module.py").split()[1]) < 0.01

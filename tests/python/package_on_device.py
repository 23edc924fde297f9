"""Holds the Python package, on the device named, to PyTorch in float64. It needs no pytest."""

import copy
import sys

import headwise
import torch
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.functional import scaled_dot_product_attention as pytorch_attention

device = sys.argv[1]
torch.manual_seed(0)


def with_gradients(function, inputs, dtype):
    inputs = [x.detach().to(dtype).requires_grad_() for x in inputs]
    output = function(*inputs)
    return [output, *torch.autograd.grad(output.square().sum(), inputs)]


def assert_close(actual, expected, dtype):
    unit = 1e-4 if dtype == torch.float32 else 8 * torch.finfo(dtype).eps
    for ours, exact in zip(actual, expected, strict=True):
        atol = unit * exact.abs().max().item()
        torch.testing.assert_close(ours.double(), exact, rtol=0, atol=atol)


def check_functions(dtype):
    inputs = [torch.randn(2, 4, 200, 64, device=device).to(dtype) for _ in range(3)]
    back = torch.arange(200, device=device)[:, None] - torch.arange(200, device=device)
    visible = (back >= 0) & (back < 30)
    expected = with_gradients(lambda *x: pytorch_attention(*x, visible), inputs, torch.float64)

    def windowed(*x):
        return headwise.attention(*x, causal=True, window=30)

    with sdpa_kernel(SDPBackend.MATH):  # which must not reach headwise
        assert_close(with_gradients(windowed, inputs, dtype), expected, dtype)
    for function in (
        torch.compile(windowed, backend="aot_eager", fullgraph=True),
        lambda *x: headwise.scaled_dot_product_attention(*x, visible),
    ):
        assert_close(with_gradients(function, inputs, dtype), expected, dtype)


def check_transforms(dtype):
    x, t = torch.randn(2, 3, 4, 100, 32, device=device).to(dtype)

    def derivatives(attend, x, t):
        def f(x):
            return attend(x, x, x, is_causal=True)

        per_sample = torch.func.vmap(torch.func.grad(lambda x: f(x).square().sum()))(x)
        return per_sample, torch.func.jvp(f, (x,), (t,))[1]

    with sdpa_kernel(SDPBackend.MATH):
        expected = derivatives(pytorch_attention, x.double(), t.double())
    assert_close(derivatives(headwise.scaled_dot_product_attention, x, t), expected, dtype)


def check_module(dtype):
    module = headwise.MultiHeadAttention(64, 4, num_kv_heads=2, rotary="adjacent")
    exact = copy.deepcopy(module).double()
    x = torch.randn(2, 50, 64)
    expected = with_gradients(lambda x: exact(x, causal=True), [x], torch.float64)
    module.to(device)
    with torch.autocast(device, dtype, enabled=dtype != torch.float32):
        actual = with_gradients(lambda x: module(x, causal=True), [x.to(device)], torch.float32)
    assert_close([each.cpu() for each in actual], expected, dtype)


for dtype in (torch.float32, torch.float16, torch.bfloat16):
    check_functions(dtype)
    check_transforms(dtype)
    check_module(dtype)
print(f"agrees with PyTorch {torch.__version__} on {device}, in three types")

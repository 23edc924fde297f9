"""`headwise.scaled_dot_product_attention`, against the function that it stands in for."""

import io
import math
import warnings

import pytest

torch = pytest.importorskip("torch")
from headwise import scaled_dot_product_attention as drop_in  # noqa: E402
from test_package import trainable, with_gradients  # noqa: E402
from torch.nn.attention.bias import causal_lower_right, causal_upper_left  # noqa: E402
from torch.nn.functional import scaled_dot_product_attention as pytorch_attention  # noqa: E402


def assert_same(inputs, *arguments, **options):
    ours, theirs = (f(*inputs, *arguments, **options) for f in (drop_in, pytorch_attention))
    torch.testing.assert_close(
        with_gradients(ours, inputs),
        with_gradients(theirs, inputs),
        rtol=1e-5,
        atol=1e-5,
        equal_nan=True,
    )


def runs_headwise(function, *arguments):
    with torch.profiler.profile() as profile:
        function(*arguments)
    return any(event.name.startswith("headwise::") for event in profile.events())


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
        ([(3, 5, 8), (3, 7, 8), (3, 7, 8)], (7,), {"scale": -0.3}),
        ([(3, 5, 8), (3, 7, 8), (3, 7, 8)], (), {"scale": 0.0}),
    ],
)
def test_it_means_what_pytorch_means(shapes, mask, options):
    inputs = trainable(*shapes)
    for attn_mask in [None] if mask is None else [torch.randn(mask), torch.rand(mask) > 0.6]:
        assert_same(inputs, attn_mask, **options)
    assert runs_headwise(lambda: drop_in(*inputs, attn_mask, **options))


@pytest.mark.filterwarnings("ignore:Lower right causal bias")
@pytest.mark.parametrize("make", [causal_upper_left, causal_lower_right])
@pytest.mark.parametrize(("queries", "keys"), [(5, 5), (3, 7), (7, 3), (1, 4)])
def test_it_understands_a_causal_bias(make, queries, keys):
    inputs = trainable((2, 3, queries, 8), (2, 3, keys, 8), (2, 3, keys, 8))
    assert_same(inputs, make(queries, keys))
    assert runs_headwise(drop_in, *inputs, make(queries, keys))
    with pytest.raises(ValueError, match="is_causal"):
        drop_in(*inputs, make(queries, keys), is_causal=True)


def test_a_causal_bias_of_other_sizes_is_refused_as_in_pytorch():
    inputs = trainable((2, 3, 4, 8), (2, 3, 7, 8), (2, 3, 7, 8))
    for function in (drop_in, pytorch_attention):
        with pytest.raises(RuntimeError):
            function(*inputs, causal_lower_right(3, 7))


@pytest.mark.parametrize(
    "shapes",
    [
        [(0, 2, 3, 4), (0, 2, 5, 4), (0, 2, 5, 4)],
        [(2, 0, 3, 4), (2, 0, 5, 4), (2, 0, 5, 4)],
        [(2, 2, 0, 4), (2, 2, 5, 4), (2, 2, 5, 4)],
        [(2, 2, 3, 4), (2, 2, 0, 4), (2, 2, 0, 4)],
        [(2, 2, 3, 0), (2, 2, 5, 0), (2, 2, 5, 4)],
        [(2, 2, 3, 4), (2, 2, 5, 4), (2, 2, 5, 0)],
    ],
)
def test_sizes_may_be_zero(shapes):
    inputs = [torch.randn(shape) for shape in shapes]
    torch.testing.assert_close(drop_in(*inputs), pytorch_attention(*inputs))


def test_pytorch_takes_what_headwise_cannot():
    class Negated(torch.Tensor):
        @classmethod
        def __torch_function__(cls, function, types, args=(), kwargs=None):
            result = super().__torch_function__(function, types, args, kwargs)
            return -result if function is pytorch_attention else result

    x = torch.randn(2, 3, 5, 8)
    assert drop_in(x.as_subclass(Negated), x, x).equal(-pytorch_attention(x, x, x))
    assert_same(trainable((3, 4), (3, 4), (3, 4)), scale=math.inf)
    assert drop_in(*[x.to("meta")] * 3).shape == x.shape
    for layout in (torch.jagged, torch.strided):
        with warnings.catch_warnings(action="ignore"):  # that they are a prototype
            parts = [torch.randn(length, 2, 8) for length in (3, 5)]
            nested = torch.nested.nested_tensor(parts, layout=layout).transpose(1, 2)
            nested = nested if layout == torch.jagged else nested.contiguous()
            ours, theirs = (f(nested, nested, nested) for f in (drop_in, pytorch_attention))
        torch.testing.assert_close(ours.unbind(), theirs.unbind())


def test_autocast_rounds_the_mask_as_pytorchs_does():
    x, mask = torch.randn(1, 2, 3, 8), torch.zeros(3, 3)
    mask[0] = torch.finfo(torch.float32).min
    with torch.autocast("cpu", torch.bfloat16):
        ours, theirs = (f(x, x, x, mask) for f in (drop_in, pytorch_attention))
    torch.testing.assert_close(ours, theirs, rtol=0, atol=4 * 2**-7)


def test_it_can_replace_pytorchs_function(monkeypatch):
    q, k = torch.randn(2, 3, 3, 8), torch.randn(2, 3, 7, 8)
    expected = pytorch_attention(q, k, k, causal_lower_right(3, 7))
    monkeypatch.setattr(torch.nn.functional, "scaled_dot_product_attention", drop_in)
    for query in (q, q.as_subclass(type("Subclass", (torch.Tensor,), {}))):
        actual = drop_in(query, k, k, causal_lower_right(3, 7))
        torch.testing.assert_close(actual.as_subclass(torch.Tensor), expected)


class Model(torch.nn.Module):
    def forward(self, x):
        return drop_in(x, x, x, is_causal=True, scale=0.3)


@pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore::FutureWarning")
def test_a_model_that_is_saved_as_a_graph_does_not_need_headwise():
    x = torch.randn(2, 3, 5, 8)
    graphs = [torch.jit.script(Model()), torch.jit.trace(Model(), x)]
    torch.jit.save(graphs[0], io.BytesIO())
    graphs += [torch.fx.symbolic_trace(Model()), torch.export.export(Model(), (x,)).module()]
    for graph in graphs:
        assert not runs_headwise(graph, x)
        torch.testing.assert_close(graph(x), Model()(x))

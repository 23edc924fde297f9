"""torch.func and torch.compile over attention, against PyTorch's math backend in float64."""

import math
import random
import sys

import pytest
from conftest import run

torch = pytest.importorskip("torch")
import headwise  # noqa: E402
from torch.autograd import forward_ad  # noqa: E402
from torch.func import functional_call, grad, hessian, jacfwd, jacrev, jvp, vjp, vmap  # noqa: E402
from torch.nn.attention import SDPBackend, sdpa_kernel  # noqa: E402
from torch.nn.functional import scaled_dot_product_attention as pytorch_attention  # noqa: E402
from torch.utils._pytree import tree_leaves, tree_map  # noqa: E402

# vmap warns when it falls back on a loop.
pytestmark = pytest.mark.filterwarnings("error:There is a performance drop")
BACKENDS = [("flash", torch.float32), ("torch", torch.float32), ("auto", torch.float64)]


def exact_scores(q, k, bias=None, sinks=None, scale=None, softcap=None, **options):
    """With a sink as one more key."""
    heads, queries, keys = q.shape[1], q.shape[2], k.shape[2]
    scores = q @ k.repeat_interleave(heads // k.shape[1], 1).mT * (scale or q.shape[3] ** -0.5)
    scores = scores if softcap is None else softcap * (scores / softcap).tanh()
    scores = scores if bias is None else scores + bias
    back = torch.arange(queries)[:, None] - torch.arange(keys)
    back = back + options.get("query_offset", keys - queries)
    visible = (back.abs() < options.get("window", math.inf)) & options.get("mask", True)
    if options.get("causal"):
        visible = visible & (back >= 0)
    if "alibi" in options:
        scores = scores - options["alibi"].double()[:, None, None] * back.abs()
    if "key_mask" in options:
        visible = visible & options["key_mask"][:, None, None]
    if "segments" in options:
        of_queries = options.get("query_segments", options["segments"])
        visible = visible & (of_queries[:, None, :, None] == options["segments"][:, None, None])
    if "key_ranges" in options:
        (begins, ends), j = options["key_ranges"][..., None].unbind(4), torch.arange(keys)
        visible = visible & ((begins <= j) & (j < ends)).any(3)
    if "relative_bias" in options:
        reach = options["relative_bias"].shape[1] // 2
        scores = scores + options["relative_bias"][:, (-back).clamp(-reach, reach) + reach]
    scores = torch.where(visible, scores, -math.inf)
    if sinks is not None:
        scores = torch.cat([scores, sinks[:, None, None].expand_as(scores[..., :1])], -1)
    return scores


def exact_weights(scores):
    """The math backend takes the scores as its mask."""
    identity = torch.eye(scores.shape[-1], dtype=scores.dtype)
    with sdpa_kernel(SDPBackend.MATH):
        return pytorch_attention(torch.zeros_like(scores), identity, identity, scores)


class Case:
    """Seeded inputs and options. `ours` and `exact` take a dict of tensors that replace some."""

    def __init__(self, seed, backend, dtype, dropout=True):
        draw = random.Random(seed)
        torch.manual_seed(seed)
        b, g, queries = draw.choice([1, 2]), draw.choice([1, 2]), draw.choice([1, 3, 5])
        h, keys = g * draw.choice([1, 2]), draw.choice([queries, queries, 4, 17])
        scores = [draw.choice([1, n]) for n in (b, h, queries)] + [keys]
        options = {
            "scale": 0.7,
            "causal": True,
            "query_offset": draw.randint(-1, 3),
            "window": draw.randint(2, 4),
            "softcap": 1.5,
            "mask": torch.rand(scores) > 0.3,
            "key_mask": torch.rand(b, keys) > 0.3,
            "segments": torch.randint(2, (b, keys)),
            "key_ranges": torch.randint(-1, keys + 2, (*scores[:2], queries, 3, 2)),
            "relative_bias": torch.randn(h, draw.choice([1, 5, 41])),
            "alibi": torch.rand(h),
            "bias": torch.randn(scores),
            "sinks": torch.randn(h),
            "dropout": 0.3 if dropout else None,
        }
        self.options = {n: x for n, x in options.items() if draw.random() < 0.4 and x is not None}
        if "segments" in self.options and (keys != queries or draw.random() < 0.5):
            self.options["query_segments"] = torch.randint(2, (b, queries))
        trained = [n for n in ("bias", "sinks", "relative_bias") if n in self.options]
        self.inputs = {
            "q": torch.randn(b, queries, h, 2).transpose(1, 2),
            "k": torch.randn(b, g, keys, 2),
            "v": torch.randn(b, g, keys, 3),
            **{n: self.options.pop(n) for n in trained},
        }
        self.backend, self.dtype, self.gives_weights = backend, dtype, seed % 7 == 6
        self.kept, self.gives_lse = 1, seed % 3 == 1
        if "dropout" in self.options and not self.gives_weights:
            # With equal scores and V = I, the output shows which weights are dropped.
            zeros, identity = torch.zeros(b, h, queries, keys), torch.eye(keys).expand(b, h, -1, -1)
            torch.manual_seed(1)
            self.kept = (
                headwise.attention(zeros, identity, identity, dropout=0.3) > 0
            ).double() / 0.7

    def ours(self, x):
        x = {**self.options, **cast(self.inputs, self.dtype), **x, "backend": self.backend}
        torch.manual_seed(1)
        return self.call(**x)

    def call(self, q, k, v, **x):
        if self.gives_weights:
            return headwise.attention_weights(q, k, **x)
        if self.gives_lse:
            output, lse = headwise.attention_with_lse(q, k, v, **x)
            return output + lse.masked_fill(lse.isneginf(), 0)[..., None]
        return headwise.attention(q, k, v, **x)

    def exact(self, x):
        x = {**self.options, **cast(self.inputs, torch.float64), **x}
        v = x.pop("v")
        scores = exact_scores(**x)
        weights = exact_weights(scores)[..., : v.shape[2]]
        if self.gives_weights:
            return weights
        output = weights * self.kept @ v.repeat_interleave(weights.shape[1] // v.shape[1], 1)
        sums = scores.exp().sum(-1, keepdim=True)
        return output + (sums + (sums == 0)).log() if self.gives_lse else output

    def check(self, transform, *arguments):
        actual = transform(self.ours, *cast(arguments, self.dtype))
        expected = transform(self.exact, *cast(arguments, torch.float64))
        assert_close(actual, expected, 1e-11 if self.dtype == torch.float64 else 2e-5)


def cast(tree, dtype):
    return tree_map(lambda x: x.to(dtype) if x.is_floating_point() else x, tree)


def assert_close(actual, expected, unit=2e-5):
    largest = max([1.0] + [x.abs().max().item() for x in tree_leaves(expected)])
    torch.testing.assert_close(
        cast(actual, torch.float64), cast(expected, torch.float64), rtol=0, atol=unit * largest
    )


def loss(f):
    return lambda x: f(x).sin().sum()


def along(f, t):
    return lambda x: jvp(f, (x,), (t,))[1]


def same(f, *more, **options):
    return vmap(f, *more, randomness="same", **options)


def forward_jacobian(f):
    return jacfwd(f, randomness="same")


def dual_tensors(f, x, t):
    """Forward over reverse, and reverse over forward, without torch.func."""
    x = {name: each.clone().requires_grad_() for name, each in x.items()}
    unused = {"allow_unused": True, "materialize_grads": True}
    with forward_ad.dual_level():
        output = f({name: forward_ad.make_dual(x[name], t[name]) for name in x})
        tangent = forward_ad.unpack_dual(output).tangent
        grads = torch.autograd.grad(
            output.sin().sum(), list(x.values()), retain_graph=True, **unused
        )
        grad_tangents = [forward_ad.unpack_dual(each).tangent for each in grads[:2]]
    return (
        tangent,
        grad_tangents,
        torch.autograd.grad(tangent.sin().sum(), list(x.values()), **unused),
    )


def of_query(f):
    return lambda q: f({"q": q})


functional = torch.autograd.functional
TRANSFORMS = {
    "grad": lambda f, x, t: grad(loss(f))(x),
    "jvp": lambda f, x, t: jvp(f, (x,), (t,)),
    "jvp of one input": lambda f, x, t: [along(f, {n: t[n]})({n: x[n]}) for n in x],
    "jacrev": lambda f, x, t: jacrev(f)(x),
    "jacfwd": lambda f, x, t: forward_jacobian(f)(x),
    "hessian": lambda f, x, t: forward_jacobian(jacrev(loss(f)))(x),
    "jacrev of jacrev": lambda f, x, t: jacrev(jacrev(loss(f)))(x),
    "jacrev of jacfwd": lambda f, x, t: jacrev(forward_jacobian(of_query(loss(f))))(x["q"]),
    "jvp of jvp": lambda f, x, t: along(along(f, t), x)(x),
    "grad of a tangent": lambda f, x, t: grad(lambda t: loss(along(f, t))(x))(t),
    "third derivative": lambda f, x, t: grad(loss(lambda x: along(grad(loss(f)), t)(x)["q"]))(x),
    "vmap over autograd": lambda f, x, t: functional.hessian(
        of_query(loss(f)), x["q"], vectorize=True
    ),
}


@pytest.mark.parametrize(("backend", "dtype"), BACKENDS)
@pytest.mark.parametrize("name", TRANSFORMS)
def test_each_transform_matches_the_math_backend(name, backend, dtype):
    for seed in range(14):
        case = Case(seed, backend, dtype)
        case.check(TRANSFORMS[name], case.inputs, tree_map(torch.randn_like, case.inputs))


@pytest.mark.parametrize(("backend", "dtype"), BACKENDS)
def test_vmap_takes_samples_of_any_tensors(backend, dtype):
    for seed in range(60):
        case, draw = Case(seed, backend, dtype), random.Random(seed)
        tensors = {n: x for n, x in {**case.inputs, **case.options}.items() if torch.is_tensor(x)}
        names = draw.sample(sorted(tensors), draw.randint(1, 3))
        samples = {n: torch.stack([x, x.flip(-1), x.roll(1, 0)], -1) for n, x in tensors.items()}
        samples = {name: samples[name] for name in names}
        tangents = tree_map(torch.randn_like, case.inputs)

        def for_each_sample(f, samples, inputs, tangents):
            def derivatives(sample):
                x = {name: sample.get(name, each) for name, each in inputs.items()}

                def g(x):
                    return f({**sample, **x})

                return g(x), grad(loss(g))(x), along(g, tangents)(x)

            summed = grad(lambda x: loss(same(lambda sample: f({**x, **sample}), -1))(samples))
            return same(derivatives, -1)(samples), summed(inputs)

        case.check(for_each_sample, samples, case.inputs, tangents)


@pytest.mark.parametrize(("backend", "dtype"), BACKENDS)
def test_dual_tensors_mix_with_the_backward_pass(backend, dtype):
    for seed in range(14):
        case = Case(seed, backend, dtype)
        arguments = case.inputs, tree_map(torch.randn_like, case.inputs)
        x, t = cast(arguments, torch.float64)
        of_gradients = along(grad(loss(case.exact)), t)(x)
        expected = (
            along(case.exact, t)(x),
            [of_gradients["q"], of_gradients["k"]],
            tuple(grad(loss(along(case.exact, t)))(x).values()),
        )
        assert_close(dual_tensors(case.ours, *cast(arguments, dtype)), expected)


def test_hessian_itself_and_a_pullback_that_is_differentiated_later():
    for seed in range(6):
        case = Case(seed, "flash", torch.float32, dropout=False)
        case.check(lambda f, x: hessian(loss(f))(x), case.inputs)

        def later(f, x):
            output, pull_back = vjp(f, x)
            return jacfwd(pull_back)(output)

        case.check(later, case.inputs)


def test_vmap_makes_one_call_for_all_samples():
    q, sinks = torch.randn(5, 2, 3, 4, 8), torch.randn(5, 3)
    for in_dims in ((0, None), (0, 0)):
        with torch.profiler.profile(record_shapes=True) as profile:
            vmap(lambda q, sinks: headwise.attention(q, q, q, sinks=sinks), in_dims)(
                q, sinks if in_dims[1] == 0 else sinks[0]
            )
        calls = [e for e in profile.events() if e.name == "headwise::_attention_forward"]
        folded = [10, 3, 4, 8] if in_dims[1] is None else [2, 15, 4, 8]
        assert len(calls) < 5 and folded in [call.input_shapes[0] for call in calls]


@pytest.mark.parametrize("in_dim", [0, None])
def test_vmap_honours_randomness(in_dim):
    zeros, identity = torch.zeros(16, 16), torch.eye(16)

    def dropped(v, _):
        # With V = I the output is the dropped weights, and V's gradient their column sums.
        output, pull_back = vjp(lambda v: headwise.attention(zeros, zeros, v, dropout=0.5), v)
        return output, pull_back(zeros + 1)[0], headwise.attention(zeros, zeros, v, dropout=0.5)

    arguments = identity.expand(3, -1, -1) if in_dim == 0 else identity, torch.zeros(3)
    with pytest.raises(RuntimeError, match="randomness"):
        vmap(dropped, (in_dim, 0))(*arguments)
    for randomness in ("same", "different"):
        output, gradient, again = vmap(dropped, (in_dim, 0), randomness=randomness)(*arguments)
        assert output[0].equal(output[1]) == again[0].equal(again[1]) == (randomness == "same")
        assert_close(gradient[..., 0], output.sum(1))


def test_alibi_slopes_refuse_a_tangent():
    x, slopes = torch.randn(1, 2, 3, 4), torch.rand(2)
    with pytest.raises(RuntimeError, match="alibi slopes are constants"):
        jvp(lambda slopes: headwise.attention(x, x, x, alibi=slopes), (slopes,), (slopes,))


@pytest.mark.parametrize("rotary", ["adjacent", "split-halves"])
@pytest.mark.parametrize("form", [headwise.MultiHeadAttention, headwise.PerHeadMultiHeadAttention])
def test_a_module_gives_per_sample_gradients_and_tangents(form, rotary):
    torch.manual_seed(0)
    module = form(8, 2, rotary=rotary, qk_norm=True).double()
    x, t = torch.randn(2, 3, 5, 8, dtype=torch.float64)
    real, segments = torch.rand(3, 5) > 0.3, torch.randint(2, (3, 5))

    def objective(parameters, x, real, segments):
        options = {"key_mask": real, "segments": segments, "causal": True}
        return functional_call(module, parameters, x, options).sin().sum()

    parameters = dict(module.named_parameters())
    actual = vmap(grad(objective), (None, 0, 0, 0))(parameters, x, real, segments)
    for i in range(3):
        expected = objective(parameters, x[i], real[i], segments[i])
        expected = torch.autograd.grad(expected, list(parameters.values()))
        assert_close([each[i] for each in actual.values()], list(expected), 1e-11)

    difference = (module(x + 1e-6 * t) - module(x - 1e-6 * t)) / 2e-6
    assert_close(jvp(module, (x,), (t,))[1], difference, 1e-7)
    with forward_ad.dual_level():
        tangent = forward_ad.unpack_dual(module(forward_ad.make_dual(x, t))).tangent
    assert_close(tangent, difference, 1e-7)
    assert_close(functional.jacobian(module, x, vectorize=True), jacfwd(module)(x), 1e-11)


def test_a_long_tangent_needs_no_matrix_of_scores():
    code = """if True:
        import headwise, torch
        peak = lambda: int(open("/proc/self/status").read().split("VmHWM:")[1].split()[0]) >> 10
        x, t = torch.randn(2, 1, 1, 8192, 8)
        f = lambda x: headwise.attention(x, x, x)
        torch.func.jvp(f, (x[:, :, :9],), (t[:, :, :9],))
        torch.func.grad(lambda x: f(x).sum())(x[:, :, :9])
        before = peak()
        torch.func.jvp(f, (x.requires_grad_(),), (t,))  # as in a model that is being trained
        torch.func.grad(lambda x: f(x).sum())(x)
        print(peak() - before)"""
    assert int(run(sys.executable, "-c", code)) < 128  # one matrix of scores is 256 MiB


def test_the_operators_pass_opcheck():
    shapes = (2, 4, 5, 8), (2, 2, 7, 8), (2, 2, 7, 3), (1, 1, 5, 7), 4, (4, 3)
    inputs = [torch.randn(shape, requires_grad=True) for shape in shapes]
    operators = torch.ops.headwise
    torch.library.opcheck(operators.attention, inputs, {"causal": True, "window": 3})
    torch.library.opcheck(operators.attention, inputs[:2])
    for backend in ("flash", "torch"):
        call = [*inputs, *[None] * 6, torch.tensor(7), None, True, None, 3, 2.0, 0.2, backend]
        call.append(backend == "flash")  # with the log-sum-exp
        torch.library.opcheck(operators._attention_forward, call)
        results = [each.detach() for each in operators._attention_forward(*call)]
        wanted = [True, False, True, True, True, True]
        torch.library.opcheck(operators._attention_backward, [*call, *results, results[0], wanted])
        torch.library.opcheck(operators._attention_tangent, [*call, *inputs[:4], None, None])


def test_compiled_code_runs_each_pass_once_at_any_length():
    module = headwise.MultiHeadAttention(16, 4, num_kv_heads=2, rotary="adjacent", qk_norm=True)

    def model(x, bias, real):
        y = module(x, causal=True, bias=bias, key_mask=real)
        return headwise.scaled_dot_product_attention(y, y, y, is_causal=True)

    def with_gradients(f, x, bias):
        output = f(x, bias, x[..., 0] > -1)
        return output, torch.autograd.grad(output.square().sum(), (x, bias))

    compiled = torch.compile(model, fullgraph=True, dynamic=True)
    for length, stance in ((9, "default"), (13, "fail_on_recompile")):
        inputs = [torch.randn(shape).requires_grad_() for shape in ((2, length, 16), (length,) * 2)]
        expected = with_gradients(model, *inputs)
        with torch.compiler.set_stance(stance), torch.profiler.profile() as profile:
            assert_close(with_gradients(compiled, *inputs), expected)
    names = [event.name for event in profile.events()]
    assert names.count("headwise::_attention_backward") == 2
    assert "aten::softmax" not in names


def test_compiled_dropout_varies_and_keeps_its_gradient():
    compiled = torch.compile(headwise.attention, fullgraph=True)
    outputs = []
    for _ in range(2):
        v = torch.eye(8, requires_grad=True)
        outputs.append(compiled(v.detach(), v.detach(), v, dropout=0.5))
        outputs[-1].sum().backward()
        assert 10 < (outputs[-1] == 0).sum() < 54
        assert_close(v.grad[:, 0], outputs[-1].sum(0))
    assert not outputs[0].equal(outputs[1])


@pytest.mark.parametrize("dynamic", [False, True])
def test_transforms_can_be_compiled(dynamic):
    q, t = torch.randn(2, 3, 2, 5, 4)

    def derivatives(attend):
        def f(q):
            return attend(q, q.cos(), q.sin())

        results = [vmap(grad(loss(f)))(q), grad(loss(grad(loss(f))))(q)]
        if not dynamic:  # PyTorch makes no dual tensor of symbolic sizes
            results += [along(f, t)(q), along(grad(loss(f)), t)(q)]
        return results

    with sdpa_kernel(SDPBackend.MATH):
        expected = derivatives(pytorch_attention)
    compiled = torch.compile(derivatives, backend="aot_eager", fullgraph=True, dynamic=dynamic)
    assert_close(compiled(headwise.attention), expected)

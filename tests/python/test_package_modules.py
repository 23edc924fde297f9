"""The five Python modules, against PyTorch's and against the C++ ones."""

import copy
import math
import pickle

import pytest

torch = pytest.importorskip("torch")
import headwise  # noqa: E402
from test_against_pytorch import assert_close, run_module  # noqa: E402
from test_package import trainable, with_gradients  # noqa: E402
from torch.nn.functional import scaled_dot_product_attention as pytorch_attention  # noqa: E402

Fused, PerHead = headwise.MultiHeadAttention, headwise.PerHeadMultiHeadAttention
both_forms = pytest.mark.parametrize("form", [Fused, PerHead])


def test_the_modules_without_parameters():
    q, k, v = trainable((2, 5, 8), (2, 7, 8), (2, 7, 3))
    plain, scaled = headwise.DotProductAttention(), headwise.ScaledDotProductAttention()
    assert_close(plain(q, k, v), (q @ k.mT).softmax(-1) @ v)
    assert_close(scaled(q, causal=True), pytorch_attention(q, q, q, is_causal=True))
    assert_close(plain.weights(q, k), (q @ k.mT).softmax(-1))
    assert not scaled(q, dropout=0.5).equal(scaled(q))
    assert scaled.eval()(q, dropout=0.5).equal(scaled(q))
    with pytest.raises(RuntimeError, match="always 1"):
        plain(q, scale=2)


def test_a_head_is_three_projections_and_attention():
    query, key = trainable((2, 5, 12), (2, 7, 12))
    head = headwise.AttentionHead(4, 3, 12)
    assert (head.d_k, head.d_v, head.d_model) == (4, 3, 12)
    q, k, v = head.linear_q(query), head.linear_k(key), head.linear_v(key)
    assert_close(head(query, key), pytorch_attention(q, k, v))
    assert_close(head.weights(query[0], key[0]), (q @ k.mT / 2).softmax(-1)[0])
    assert headwise.AttentionHead(12, 4)(query).shape == (2, 5, 4)


@both_forms
def test_the_textbooks_constructor(form):
    module = form(3, 4, 5, 14)
    assert (module.num_heads, module.d_k, module.d_v, module.d_model) == (3, 4, 5, 14)
    with pytest.raises(TypeError, match="n_heads, d_k, d_v, d_model"):
        form(12, 3, 1)


@both_forms
@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"num_heads": 5}, "must divide"),
        ({"num_kv_heads": 2}, "must divide"),
        ({"kdim": 0}, "at least 1"),
        ({"dropout": 1.0}, "dropout"),
        ({"rotary": "halves"}, "'split-halves'"),
        ({"rotary": "adjacent", "d_k": 3}, "even d_k"),
        ({"rotary_base": 500}, "needs rotary"),
        ({"rotary": "adjacent", "rotary_base": 0}, "positive"),
    ],
)
def test_a_module_that_could_not_run_is_not_built(form, options, cause):
    with pytest.raises(ValueError, match=cause):
        form(**{"d_model": 12, "num_heads": 3, **options})


@pytest.mark.parametrize(("form", "name"), [(Fused, "fused"), (PerHead, "per-head")])
def test_the_weights_suit_the_cpp_module(tmp_path, form, name):
    query, key, value = trainable((2, 5, 12), (2, 7, 6), (2, 7, 9))
    module = form(12, 3, kdim=6, vdim=9)
    options = {"mask": torch.rand(2, 5, 7) > 0.3, "key_mask": torch.rand(2, 7) > 0.3}
    inputs = {"query": query, "key": key, "value": value, **options}
    results, _ = run_module(name, tmp_path, module.state_dict(), inputs, 3, True)
    assert_close(module(query, key, value, **options), results["output"])
    assert_close(module.weights(query, key, **options), results["weights"])


def test_the_fused_module_loads_a_layer_that_cpp_trained(story_model):
    import baseline
    from safetensors.torch import load_file

    state = load_file(story_model / "model.safetensors")
    prefix = "blocks.0.attention."
    module = Fused(64, 4, rotary="adjacent", qk_norm=True)
    module.load_state_dict({n.removeprefix(prefix): t for n, t in state.items() if prefix in n})
    options = baseline.ModelOptions(width=64, positions="rotary", qk_norm=True, bias=True)
    twin = baseline.Block(options, pytorch_attention)
    for name in ("weight", "bias"):
        getattr(twin.qkv, name).data = baseline.packed(state)[f"blocks.0.qkv.{name}"]
        getattr(twin.out, name).data = state[f"{prefix}W_o.{name}"]
    (x,) = trainable((2, 9, 64))
    assert_close(module(x, causal=True), twin.attention(x, None))
    assert_close(module(x[0], causal=True), twin.attention(x, None)[0])


@both_forms
@pytest.mark.parametrize("options", [{}, {"kdim": 6, "vdim": 9}, {"bias": False}])
def test_either_form_loads_every_layout_inside_a_model(form, options):
    theirs = torch.nn.MultiheadAttention(12, 3, batch_first=True, **options)
    for parameter in theirs.parameters():
        torch.nn.init.normal_(parameter, std=0.3)
    inputs = trainable((2, 5, 12), (2, 7, theirs.kdim), (2, 7, theirs.vdim))
    state = torch.nn.Sequential(theirs, torch.nn.LayerNorm(12)).state_dict()
    for each in (form, PerHead, Fused, PerHead):
        model = torch.nn.Sequential(each(12, 3, **options), torch.nn.LayerNorm(12))
        names = list(state)
        model.load_state_dict(state)
        assert list(state) == names
        assert_close(model[0](*inputs), theirs(*inputs)[0])
        state = model.state_dict()


@both_forms
def test_either_form_loads_the_parameters_of_the_fused_cpp_module(form):
    theirs, x = torch.nn.MultiheadAttention(8, 2, batch_first=True), torch.randn(2, 5, 8)
    state = {
        name.replace("in_proj_", "linear_qkv.").replace("out_proj", "linear_o"): tensor
        for name, tensor in theirs.state_dict().items()
    }
    module = form(8, 2)
    module.load_state_dict(state)
    assert_close(module(x), theirs(x, x, x)[0])


def test_weights_that_do_not_fit_are_named():
    with pytest.raises(RuntimeError, match=r"in_proj_weight must be \[36, 12\]"):
        Fused(12, 3).load_state_dict(torch.nn.MultiheadAttention(8, 2).state_dict())
    with pytest.raises(RuntimeError, match="bias_k"):
        Fused(8, 2).load_state_dict(
            torch.nn.MultiheadAttention(8, 2, add_bias_kv=True).state_dict()
        )


@pytest.mark.parametrize("batch", [(2,), ()])
def test_the_forms_convert_exactly(batch):
    options = {"num_kv_heads": 2, "d_v": 5, "rotary": "adjacent", "qk_norm": True, "dropout": 0.5}
    options.update(bias=False, output_bias=True)
    fused = Fused(16, 4, **options).double().eval()
    fused.set_head_gate(torch.nn.Parameter(torch.tensor([1.0, 0.0, 2.0, 0.5])))
    random_state = torch.get_rng_state()
    per_head = headwise.to_per_head(fused)
    again = headwise.to_fused(per_head)
    assert torch.get_rng_state().equal(random_state)

    x = torch.randn(*batch, 6, 16, dtype=torch.float64, requires_grad=True)
    call = {
        "causal": True,
        "key_mask": torch.rand(*batch, 6) > 0.3,
        "bias": torch.randn(1, 4, 6, 6),
    }
    call.update(alibi=torch.rand(4), sinks=torch.randn(4), mask=torch.rand(1, 6, 6) > 0.2)
    inputs = [x, fused.head_gate]
    for module in (per_head, again):
        assert_close(
            with_gradients(module(x, **call), inputs),
            with_gradients(fused(x, **call), inputs),
            1e-6,
        )
        assert_close(module.weights(x, **call), fused.weights(x, **call), 1e-12)
        assert module.dropout == 0.5 and all(each.requires_grad for each in module.parameters())
    memory = [each.data_ptr() for m in (fused, per_head, again) for each in m.parameters()]
    assert len(set(memory)) == len(memory)


@both_forms
def test_what_padding_holds_reaches_no_gradient(form):
    module, x, real = form(8, 2), torch.randn(2, 5, 8), torch.arange(5) < torch.tensor([[3], [5]])
    results = [
        with_gradients(
            module(x.where(real[..., None], filler), key_mask=real)[real], list(module.parameters())
        )
        for filler in (0.0, math.nan)
    ]
    assert_close(*results)


def test_the_fused_module_projects_once_unless_a_layer_was_changed():
    def products(module, x):
        with torch.profiler.profile() as profile:
            module(x)
        return sum(event.name == "aten::linear" for event in profile.events())

    module, x = Fused(8, 2), torch.randn(2, 5, 8)
    assert products(module, x) == 2
    hooked, wrapped, doubled = (copy.deepcopy(module) for _ in range(3))
    hooked.W_v.register_forward_hook(lambda layer, inputs, output: 2 * output)
    wrapped.W_v = torch.nn.Sequential(doubled.W_v)
    for parameter in doubled.W_v.parameters():
        parameter.data *= 2
    assert_close([hooked(x), wrapped(x)], [doubled(x)] * 2)


def test_a_module_pickled_by_the_first_release_still_works():
    module, x = Fused(12, 3, d_v=5, kdim=6, vdim=6), torch.randn(2, 5, 12)
    old = copy.deepcopy(module)
    for name in ("d_model", "d_k", "d_v", "kdim", "vdim"):
        delattr(old, name)
    assert b"headwise._module" in pickle.dumps(old)
    loaded = headwise.to_per_head(pickle.loads(pickle.dumps(old)))
    assert_close(loaded(x, x[..., :6]), module(x, x[..., :6]))


@both_forms
def test_dropout_gates_and_freezing_do_what_was_asked(form):
    module, x = form(8, 2, dropout=0.5), torch.randn(2, 6, 8)
    assert module(x, dropout=0).equal(module(x, dropout=0)) and not module(x).equal(module(x))
    module.dropout = 0.0
    assert module(x).equal(module(x))
    with pytest.raises(ValueError, match="cross-attention"):
        module(x, x + 1, segments=torch.zeros(2, 6, dtype=torch.long))

    module.set_head_gate(torch.tensor([1.0, 0.0]))
    for other in (Fused(8, 2), PerHead(8, 2)):
        torch.nn.Sequential(other).load_state_dict(torch.nn.Sequential(module).state_dict())
        assert_close(other(x), module(x))

    for name, parameter in module.named_parameters():
        parameter.requires_grad_("_o." in name)
    other = headwise.to_per_head(module) if form is Fused else headwise.to_fused(module)
    assert all(each.requires_grad == ("_o." in name) for name, each in other.named_parameters())


@pytest.mark.parametrize("form", [headwise.MultiHeadAttention, headwise.PerHeadMultiHeadAttention])
def test_each_heads_matrices_are_read_and_set(form):
    torch.manual_seed(0)
    module, x = form(6, 3, d_k=4, d_v=5).double(), torch.randn(7, 6).double()
    module.set_weight("key", new := torch.randn(4, 6).double(), head=1)
    module.set_bias("value", torch.arange(15.0))
    assert module.get_weight("key")[4:8].equal(new)
    assert module.get_bias("value", 2).tolist() == [10, 11, 12, 13, 14]

    expected, names = module.get_bias("output"), ("query", "key", "value")
    weights = {(n, h): module.get_weight(n, h) for n in (*names, "output") for h in range(3)}
    for h in range(3):
        q, k, v = (x @ weights[n, h].requires_grad_().T + module.get_bias(n, h) for n in names)
        expected = (
            expected + (q @ k.T / 2).softmax(-1) @ v @ weights["output", h].requires_grad_().T
        )
    with pytest.raises(RuntimeError, match="no gradient"):
        module.weight_grad("query")
    assert_close(output := module(x), expected)
    (output.sum() + expected.sum()).backward()
    assert_close([module.weight_grad(*key) for key in weights], [w.grad for w in weights.values()])
    assert module.bias_grad("output").tolist() == [7] * 6

    with pytest.raises(IndexError, match="heads 0 to 2"):
        module.get_weight("query", 3)
    with pytest.raises(ValueError, match=r"shape \[4, 6\]"):
        module.set_weight("query", new.T, 0)

"""Exporters, and PyTorch's other tools that look inside a model."""

import random

import pytest

torch = pytest.importorskip("torch")
import headwise  # noqa: E402
import onnxruntime  # noqa: E402
from test_transforms import Case, assert_close  # noqa: E402
from torch import nn  # noqa: E402
from torch.export import Dim, export  # noqa: E402
from torch.nn.attention import SDPBackend, sdpa_kernel  # noqa: E402
from torch.utils.flop_counter import FlopCounterMode  # noqa: E402

STEPS = {"rotary": "adjacent", "qk_norm": True}
MODULES = {
    "dot product": headwise.DotProductAttention,
    "scaled": headwise.ScaledDotProductAttention,
    "head": lambda: headwise.AttentionHead(8, 4, **STEPS),
    "per head": lambda: headwise.PerHeadMultiHeadAttention(8, 2, rotary="split-halves"),
    "fused": lambda: headwise.MultiHeadAttention(8, 2, num_kv_heads=1, dropout=0.1, **STEPS),
}
each_module = pytest.mark.parametrize("name", MODULES)


class Calling(nn.Module):
    def __init__(self, function, *modules):
        super().__init__()
        self.function, self.parts = function, nn.ModuleList(modules)

    def forward(self, x):
        return self.function(x, *self.parts)


def decomposed(model, x, **options):
    program = export(model.eval(), (x,), **options).run_decompositions()
    assert not [node for node in program.graph.nodes if "headwise" in str(node.target)]
    return program.module()


def in_onnx_runtime(model, x, shapes, path):
    torch.onnx.export(model.eval(), (x,), path, dynamic_shapes=shapes, verbose=False)
    session = onnxruntime.InferenceSession(path)
    name = session.get_inputs()[0].name
    return lambda x: torch.from_numpy(session.run(None, {name: x.numpy()})[0])


@pytest.mark.parametrize("seed", range(14))
def test_any_call_is_exported_as_its_formula(seed):
    case = Case(seed, "auto", torch.float32, dropout=False)
    inputs = {**case.inputs, **case.options}
    exported = decomposed(Calling(lambda x: case.call(**x)), inputs, strict=seed % 2 == 0)
    assert_close(exported(inputs), case.exact({}))


def with_options(x, module):
    real, segments = x[..., 0] > -1, (x[..., 1] > 0).long()
    return module(x, causal=True, window=4, key_mask=real, segments=segments)


@each_module
@pytest.mark.parametrize("strict", [False, True])
def test_a_module_is_exported_for_any_batch_and_length(name, strict):
    torch.manual_seed(0)
    model, shapes = Calling(with_options, MODULES[name]()), [{0: Dim("B"), 1: Dim("L")}]
    exported = decomposed(model, torch.randn(2, 6, 8), strict=strict, dynamic_shapes=shapes)
    for x in (torch.randn(3, 2, 8), torch.randn(1, 33, 8)):
        assert_close(exported(x), model(x))


def test_exported_dropout_still_drops():
    model = Calling(lambda x: headwise.attention(x * 0, x, x, dropout=0.5, alibi=torch.zeros(1)))
    assert 0.4 < (decomposed(model, torch.eye(40))(torch.eye(40)) == 0).float().mean() < 0.6


def _every_option(x, module):
    tensors = {"bias": x @ x.mT, "alibi": torch.tensor([0.5, 0.1]), "sinks": x[0, 0, :2]}
    masks = {"key_mask": x[..., 0] > -1, "segments": (x[..., 1] > 0).long(), "mask": x @ x.mT > -2}
    tensors |= {"relative_bias": x[0, :2, :5], "key_ranges": (x * 5).long().unflatten(2, (4, 2))}
    return module(x, scale=0.7, softcap=3.0, **tensors, **masks)


@pytest.mark.parametrize(
    ("call", "name"),
    [
        (lambda x, module: module(x, causal=True, window=4), "fused"),
        (lambda x, module: module(x[:, 2:], x, causal=True), "head"),
        (with_options, "per head"),
        (_every_option, "fused"),
    ],
)
def test_onnx_runtime_runs_it_at_another_length(call, name, tmp_path):
    torch.manual_seed(0)
    model, shapes = Calling(call, MODULES[name]()), [{0: Dim.DYNAMIC, 1: Dim.DYNAMIC}]
    exported = in_onnx_runtime(model, torch.randn(2, 6, 8), shapes, tmp_path / "model.onnx")
    for x in (torch.randn(3, 4, 8), torch.randn(1, 41, 8)):
        assert_close(exported(x), model(x))


def test_a_run_is_exported_to_onnx(story_model, tmp_path):
    model = headwise.load(story_model)
    shapes = [{1: Dim("length", max=model.options.context)}]
    exported = in_onnx_runtime(model, model.encode("1 匹"), shapes, tmp_path / "model.onnx")
    tokens = model.encode("17 匹の猫 😺 sat on")
    assert_close(exported(tokens), model(tokens))


def test_the_drop_in_is_exported_strictly():
    model = Calling(lambda x: headwise.scaled_dot_product_attention(x, x, x, is_causal=True))
    x = torch.randn(1, 2, 5, 4)
    assert_close(decomposed(model, x, strict=True)(x), model(x))


@each_module
def test_fx_records_one_call_and_tracing_works(name):
    model, x = Calling(with_options, MODULES[name]()).eval(), torch.randn(2, 6, 8)
    graph = torch.fx.symbolic_trace(model)
    assert [node.target for node in graph.graph.nodes if node.op == "call_module"] == ["parts.0"]
    for form in (graph, torch.jit.trace(model, torch.randn(2, 6, 8))):
        assert_close(form(x), model(x))


def flops(function, *inputs):
    with FlopCounterMode(display=False) as counter:
        output = function(*inputs)
        forward = counter.get_total_flops()
        output.sum().backward()
    return forward, counter.get_total_flops() - forward


def test_flops_are_counted_as_for_pytorchs_attention():
    sizes = [random.Random(0).randint(2, 9), 4]
    inputs = [torch.randn(*sizes, n, d).requires_grad_() for n, d in ((5, 8), (7, 8), (7, 3))]
    with sdpa_kernel(SDPBackend.MATH):
        forward, _ = flops(nn.functional.scaled_dot_product_attention, *inputs)
    shapes = [x.shape for x in inputs]
    backward = torch.utils.flop_counter.sdpa_backward_flop_count((*sizes, 5, 3), *shapes)
    assert flops(headwise.attention, *inputs) == (forward, backward)


@each_module
def test_shapes_are_found_on_the_meta_device(name):
    expected = with_options(torch.randn(2, 6, 8), MODULES[name]())
    with torch.device("meta"):
        x = torch.randn(2, 6, 8, requires_grad=True)
        output = with_options(x, MODULES[name]())
    assert output.shape == expected.shape
    assert torch.autograd.grad(output.sum(), x)[0].shape == x.shape


def test_a_global_hook_sees_each_projection():
    module, seen = MODULES["fused"](), []
    with nn.modules.module.register_module_forward_hook(lambda layer, *_: seen.append(layer)):
        module(torch.randn(2, 3, 8))
    assert seen == [*module.children(), module]


def test_saved_tensors_can_be_moved_away():
    x, packed = torch.randn(1, 2, 9, 4, requires_grad=True), []
    expected = torch.autograd.grad(headwise.attention(x, x, x).square().sum(), x)

    def pack(tensor):
        packed.append(tensor.shape)
        return -tensor

    with torch.autograd.graph.saved_tensors_hooks(pack, torch.neg):
        output = headwise.attention(x, x, x)
    assert packed.count(x.shape) == 4  # q, k, v and the output
    assert_close(torch.autograd.grad(output.square().sum(), x), expected, 0)

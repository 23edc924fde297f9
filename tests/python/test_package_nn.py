"""`headwise.nn.MultiheadAttention`, against PyTorch's in float64."""

import copy
import io
import random

import pytest

torch = pytest.importorskip("torch")
import headwise  # noqa: E402
from test_transforms import assert_close, cast  # noqa: E402
from torch import nn  # noqa: E402

pytestmark = pytest.mark.filterwarnings("ignore:.*(mismatched|nested|jit)")


def random_call(seed):
    draw = random.Random(seed)
    torch.manual_seed(seed)

    def maybe(chance=0.5):
        return draw.random() < chance

    heads, batch, queries = draw.choice([1, 2, 4]), draw.choice([None, 1, 3]), draw.randint(1, 6)
    shared = draw.choice(["all", "key and value", "none"])
    keys = queries if shared == "all" else draw.randint(1, 20)
    built = {"embed_dim": 8, "num_heads": heads, "bias": maybe(), "batch_first": maybe()}
    built |= {"add_bias_kv": maybe(0.3), "add_zero_attn": maybe(0.3), "dropout": 0.3 * maybe()}
    if shared != "all" and maybe():
        built |= {"kdim": 5, "vdim": 5 if shared == "key and value" else draw.choice([3, 8])}

    def tokens(length, width):
        x = torch.randn(batch or 1, length, width)
        return x[0] if batch is None else x if built["batch_first"] else x.transpose(0, 1)

    def mask(*shape):
        hidden = (torch.rand(shape) < 0.4).index_fill(-1, torch.tensor(0), False)
        return hidden if maybe() else torch.randn(shape).masked_fill(hidden, -torch.inf)

    inputs = [tokens(queries, 8)]
    inputs += [tokens(keys, built.get("kdim", 8))] * (shared != "all")
    inputs += [tokens(keys, built.get("vdim", 8))] * (shared == "none")
    call = {"need_weights": maybe(), "average_attn_weights": maybe()}
    if maybe():
        call["key_padding_mask"] = mask(*[batch] * (batch is not None), keys)
    if maybe(0.25):
        call |= {"is_causal": True, "attn_mask": torch.ones(queries, keys).bool().triu(1)}
    elif maybe():
        call["attn_mask"] = mask(*[(batch or 1) * heads] * maybe(), queries, keys)
    return built, inputs, call


def results(module, inputs, call, dtype):
    def leaf(x):
        is_float = torch.is_tensor(x) and x.is_floating_point()
        return x.to(dtype).detach().requires_grad_() if is_float else x

    inputs, call = [leaf(x) for x in inputs], {name: leaf(x) for name, x in call.items()}
    outputs = module.to(dtype)(*[*inputs, inputs[-1], inputs[-1]][:3], **call)
    assert (outputs[1] is not None) == call["need_weights"]
    outputs = [x for x in outputs if x is not None]
    leaves = [x for x in (*inputs, *call.values()) if torch.is_tensor(x) and x.requires_grad]
    loss = sum(x.sin().sum() for x in outputs)
    return outputs, torch.autograd.grad(loss, [*leaves, *module.parameters()])


def test_every_argument_means_what_it_does_in_pytorch():
    for seed in range(400):
        built, inputs, call = random_call(seed)
        modules = []
        for form in (headwise.nn.MultiheadAttention, nn.MultiheadAttention):
            torch.manual_seed(seed)
            modules.append(form(**built).train(not built["dropout"]))
        assert_close(*(dict(module.state_dict()) for module in modules), 0)
        source, target = modules if seed % 2 else modules[::-1]
        for parameter in source.parameters():
            nn.init.normal_(parameter, std=0.4)
        target.load_state_dict(source.state_dict())
        expected = results(modules[1], inputs, call, torch.float64)
        assert_close(results(modules[0], inputs, call, torch.float32), expected)


@pytest.mark.parametrize("need_weights", [False, True])
def test_dropout_drops_its_share_and_scales_the_rest(need_weights):
    module = headwise.nn.MultiheadAttention(64, 1, dropout=0.25, bias=False)
    identity = torch.eye(64)
    weights = {"in_proj_weight": torch.cat([identity * 0, identity * 0, identity])}
    module.load_state_dict({**weights, "out_proj.weight": identity})
    torch.manual_seed(0)
    output, weights = module(identity, identity, identity, need_weights=need_weights)
    assert 0.22 < (output == 0).float().mean() < 0.28
    assert_close(output.max() * 64, torch.tensor(1 / 0.75))
    assert weights is None or weights.equal(output)


@pytest.mark.parametrize("need_weights", [False, True])
def test_a_row_that_sees_nothing_is_zero_before_the_projection(need_weights):
    module, x = headwise.nn.MultiheadAttention(8, 2), torch.randn(3, 2, 8, requires_grad=True)
    nn.init.normal_(module.out_proj.bias)
    output, _ = module(x, x, x, torch.tensor([[True], [False]]).expand(2, 3), need_weights)
    assert_close(output[:, 0], module.out_proj.bias.expand(3, 8))
    assert torch.autograd.grad(output.sum(), x)[0].isfinite().all()


@pytest.mark.parametrize(
    ("call", "words"),
    [
        ({"attn_mask": torch.zeros(2, 3, 3)}, "attn_mask must have a shape"),
        ({"key_padding_mask": torch.zeros(3, 2)}, "key_padding_mask must have a shape"),
        ({"attn_mask": torch.zeros(3, 3).long()}, "bool or float"),
        ({"is_causal": True}, "give that too"),
        ({"key": torch.zeros(3, 1, 8)}, "one batch size"),
    ],
)
def test_mistakes_are_named(call, words):
    inputs = dict.fromkeys(["query", "key", "value"], torch.zeros(3, 2, 8))
    with pytest.raises(RuntimeError, match=words):
        headwise.nn.MultiheadAttention(8, 2)(**inputs | call)


def transformer_and_call(**options):
    torch.manual_seed(0)
    model = nn.Transformer(16, 2, 2, 1, 24, dropout=0.0, batch_first=True, **options)
    padding = torch.arange(7) >= torch.tensor([[7], [4], [2]])
    call = {"src": torch.randn(3, 7, 16), "tgt": torch.randn(3, 5, 16)}
    call |= {"src_key_padding_mask": padding, "memory_key_padding_mask": padding}
    return model, call | {"tgt_mask": nn.Transformer.generate_square_subsequent_mask(5)}


@pytest.mark.parametrize("norm_first", [False, True])
@pytest.mark.parametrize("training", [False, True])
def test_no_layer_of_a_converted_model_goes_around_it(training, norm_first):
    model, call = transformer_and_call(norm_first=norm_first)
    expected = copy.deepcopy(model).double()(**cast(call, torch.float64))
    parameters = list(model.parameters())
    assert headwise.nn.convert(model).train(training) is model
    assert all(a is b for a, b in zip(parameters, model.parameters(), strict=True))
    with torch.set_grad_enabled(training), torch.profiler.profile() as profile:
        assert_close(copy.deepcopy(model)(**call), expected)
    names = [event.name for event in profile.events()]
    assert names.count("headwise::attention") == 4 and "aten::softmax" not in names


def test_a_nested_tensor_gives_pytorchs_weights():
    theirs = nn.MultiheadAttention(8, 2, batch_first=True).eval()
    x = torch.nested.nested_tensor([torch.randn(4, 8), torch.randn(2, 8)])
    ours = headwise.nn.convert(copy.deepcopy(theirs))
    with torch.no_grad():
        actual, expected = (module(x, x, x) for module in (ours, theirs))
    assert_close([*actual[0].unbind(), actual[1]], [*expected[0].unbind(), expected[1]])


class Doubled(nn.Module):
    def forward(self, x):
        return 2 * x


@pytest.mark.parametrize("way", ["hook", "adapter", "parametrization"])
def test_hooks_and_adapters_act_in_evaluation_too(way):
    layer = nn.TransformerEncoderLayer(8, 2, 8, batch_first=True).eval()
    expected, x = copy.deepcopy(layer), torch.randn(2, 3, 8)
    expected.self_attn.out_proj.weight.detach().mul_(2)
    attention = headwise.nn.convert(layer).self_attn
    if way == "hook":
        attention.out_proj.register_forward_hook(lambda _, __, y: 2 * y)
    elif way == "adapter":
        attention.out_proj = nn.Sequential(Doubled(), attention.out_proj)
    else:
        nn.utils.parametrize.register_parametrization(attention.out_proj, "weight", Doubled())
    with torch.no_grad():
        assert_close(layer(x), expected(x))


def test_a_subclass_is_not_converted_in_silence():
    class Own(nn.MultiheadAttention):
        pass

    model = nn.Sequential(nn.MultiheadAttention(4, 1), Own(4, 1))
    with pytest.raises(TypeError, match="1 is a Own"):
        headwise.nn.convert(model)
    assert type(model[0]) is nn.MultiheadAttention


def test_a_converted_model_is_compiled_scripted_exported_and_pickled():
    model, call = transformer_and_call()
    call["tgt_is_causal"] = True
    expected = model(**call)
    headwise.nn.convert(model)
    torch.save(model, file := io.BytesIO())
    forms = [torch.load(io.BytesIO(file.getvalue()), weights_only=False), torch.jit.script(model)]
    forms.append(torch.compile(model, backend="aot_eager", fullgraph=True))
    forms += [torch.export.export(model, (), call, strict=x).module() for x in (False, True)]
    for form in forms:
        assert_close(form(**call), expected)

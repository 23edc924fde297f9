"""The modules, the model and the trainer against real PyTorch."""

import json

import pytest
from conftest import metrics, probe

torch = pytest.importorskip("torch")
import baseline  # noqa: E402
from safetensors.torch import load_file, save_file  # noqa: E402


def assert_close(actual, expected, tolerance=1e-5):
    torch.testing.assert_close(actual, expected, rtol=0, atol=tolerance)


def run_module(form, tmp_path, weights, inputs, heads, bias):
    names = [tmp_path / f"{name}.safetensors" for name in ("inputs", "weights", "results", "saved")]
    save_file(inputs, names[0], {"heads": str(heads), "bias": str(bias)})
    save_file({name: tensor.clone() for name, tensor in weights.items()}, names[1])
    probe(form, *names)
    return load_file(names[2]), load_file(names[3])


@pytest.mark.parametrize("form", ["fused", "per-head"])
@pytest.mark.parametrize(
    ("cross", "options"),
    [(False, {}), (True, {"bias": False}), (True, {"kdim": 10, "vdim": 7})],
)
def test_weights_go_from_python_to_cpp_and_back(form, cross, options, tmp_path):
    torch.manual_seed(0)
    original = torch.nn.MultiheadAttention(24, 3, batch_first=True, **options)
    for parameter in original.parameters():
        torch.nn.init.normal_(parameter, std=0.15)
    keys = 70 if cross else 9
    inputs = {
        "query": torch.randn(2, 9, 24),
        "mask": torch.ones(9, keys, dtype=torch.bool).tril(keys - 9),
        "key_mask": torch.arange(keys) < torch.tensor([[keys], [5]]),
    }
    if cross:
        inputs["key"] = torch.randn(2, keys, original.kdim)
        inputs["value"] = torch.randn(2, keys, original.vdim)
    results, saved = run_module(
        form, tmp_path, original.state_dict(), inputs, 3, options.get("bias", True)
    )

    returned = torch.nn.MultiheadAttention(24, 3, batch_first=True, **options)
    returned.load_state_dict(saved)
    for module in (original, returned):
        query = inputs["query"].clone().requires_grad_()
        output, weights = module(
            query,
            inputs.get("key", query),
            inputs.get("value", query),
            attn_mask=~inputs["mask"],
            key_padding_mask=~inputs["key_mask"],
            average_attn_weights=False,
        )
        output.square().sum().backward()
        assert_close(results["output"], output)
        assert_close(results["weights"], weights)
        assert_close(results["query_gradient"], query.grad)
        assert_close(results["w_o_gradient"], module.out_proj.weight.grad)


@pytest.mark.parametrize("layout", ["separate", "per-head"])
def test_textbook_state_dicts_load(layout, tmp_path):
    torch.manual_seed(0)
    nn = torch.nn
    x = torch.randn(2, 5, 8)
    if layout == "separate":
        module = nn.ModuleDict({name: nn.Linear(8, 8) for name in ("W_q", "W_k", "W_v", "W_o")})
        parts = zip(*(module[name](x).chunk(2, -1) for name in ("W_q", "W_k", "W_v")), strict=True)
    else:
        names = ("linear_q", "linear_k", "linear_v")
        heads = [nn.ModuleDict({name: nn.Linear(8, 4) for name in names}) for _ in range(2)]
        module = nn.ModuleDict({"heads": nn.ModuleList(heads), "linear_o": nn.Linear(8, 8)})
        parts = ([head[name](x) for name in names] for head in heads)
    joined = torch.cat([(q @ k.mT / 2).softmax(-1) @ v for q, k, v in parts], -1)
    expected = module["W_o" if layout == "separate" else "linear_o"](joined)

    results, _ = run_module("fused", tmp_path, module.state_dict(), {"query": x}, 2, True)
    assert_close(results["output"], expected)


@pytest.mark.parametrize(
    ("model", "train"),
    [
        ({}, {}),
        ({"attention": "per-head", "bias": True, "scaled": False}, {"accumulation": 2}),
        ({"positions": "sinusoidal", "mlp": "swiglu", "causal": False}, {"clip": 0.1}),
        ({"positions": "rotary", "norm": "rms", "kv_heads": 2, "qk_norm": True}, {"clip": 0}),
        ({"positions": "alibi", "mlp": "none", "window": 5, "tied": False}, {"decay": "linear"}),
        ({"mlp": "squared-relu", "mlp_width": 40}, {"optimizer": "muon", "muon_rate": 0.003}),
    ],
)
def test_logits_gradients_and_ten_losses_match_the_baseline(model, train, tmp_path):
    recipe = {
        "data": {"task": "sort"},
        "model": {"context": 16, "layers": 2, "heads": 6, "width": 48, "init_std": 0.1, **model},
        "train": {"steps": 10, "batch": 8, "warmup": 3, "learning_rate": 3e-3, **train},
    }
    (tmp_path / "recipe.json").write_text(json.dumps(recipe))
    run = tmp_path / "run"
    probe("train", tmp_path / "recipe.json", run)
    record = load_file(run / "record.safetensors")

    model_options, train_options = baseline.options_of(recipe)
    twin = baseline.Transformer(model_options, vocab_size=12)
    twin.load_headwise(load_file(run / "first.safetensors"))
    assert_close(record["logits"], twin(record["inputs.0"]))
    twin.loss(record["inputs.0"], record["targets.0"]).backward()
    gradients = {name: parameter.grad for name, parameter in twin.named_parameters()}
    assert_close(baseline.packed(load_file(run / "gradients.safetensors")), gradients)

    # The twin takes each step's accumulated batches as one.
    numbers, parts = iter(range(100)), train_options.accumulation
    train_options.accumulation = 1

    def next_batch():
        step = [next(numbers) for _ in range(parts)]
        return [torch.cat([record[f"{name}.{n}"] for n in step]) for name in ("inputs", "targets")]

    losses = [loss.item() for loss in baseline.train(twin, train_options, next_batch)]
    # PyTorch's Muon works in bfloat16.
    tolerance = 2e-3 if "optimizer" in train else 2e-5
    assert [line["loss"] for line in metrics(run)] == pytest.approx(losses, abs=tolerance)

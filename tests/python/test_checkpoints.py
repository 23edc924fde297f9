"""What Python's `torch.save` writes, read by `load_tensors` and loaded into the C++ modules."""

import argparse
import collections
import json
import os
import pickle
import zipfile

import pytest
from conftest import headwise, probe

torch = pytest.importorskip("torch")
import numpy as np  # noqa: E402
from safetensors.torch import load_file, save_file  # noqa: E402
from test_against_pytorch import assert_close  # noqa: E402
from torch import nn  # noqa: E402

Pair = collections.namedtuple("Pair", "first second")


def tensors_in(path):
    probe("tensors", path, path.with_suffix(".results"))
    return {name: x.clone() for name, x in load_file(path.with_suffix(".results")).items()}


def refusal_of(path):
    return probe("tensors", path, path.with_suffix(".results"), ok=False)


def rewritten(path, change):
    """A copy of the archive, with `change(name, content)` for each record's content."""
    copy = path.with_suffix(".changed")
    with (
        zipfile.ZipFile(path) as source,
        zipfile.ZipFile(copy, "w", zipfile.ZIP_DEFLATED) as target,
    ):
        for name in source.namelist():
            target.writestr(name, change(name, source.read(name)))
    return copy


@pytest.mark.parametrize("protocol", [2, 4, 5])
def test_tensors_of_every_kind_are_found_in_a_checkpoint(protocol, tmp_path):
    x = torch.randn(4, 6)
    noted = x + 1
    noted.note = "an attribute"
    types = ["float64", "float16", "bfloat16", "int64", "int8", "uint8", "uint16", "bool"]
    tensors = {name: (x * 9).abs().to(getattr(torch, name)) for name in types}
    tensors.update(whole=x, transposed=x.T, part=x[1:, ::2], expanded=x[0].expand(3, 6))
    tensors.update(scalar=x[1, 2], empty=x[:0], parameter=nn.Parameter(x), buffer=nn.Buffer(x * 2))
    tensors.update(noted=noted, conjugate=(x + 1j).conj(), negated=(x * 1j).conj().imag)
    settings = argparse.Namespace(rate=np.float64(0.1), seed=2**70, tags={"a"}, scale=x[0])
    settings.itself = settings
    checkpoint = {
        "模型": collections.OrderedDict(tensors),
        "state": {0: [x[2], None, Pair(x[3], b"")]},
    }
    checkpoint.update(args=settings, random=np.random.get_state(), text="a" * 5000, step=-3)
    torch.save(checkpoint, tmp_path / "file", pickle_protocol=protocol)

    expected = {f"模型.{name}": each.detach() for name, each in tensors.items()}
    expected.update({"state.0.0": x[2], "state.0.2.0": x[3], "args.scale": x[0]})
    assert_close(tensors_in(tmp_path / "file"), expected, 0)


def test_other_objects_in_a_checkpoint_are_passed_over(tmp_path):
    model, x = nn.Linear(2, 3), torch.ones(2)
    optimizer = torch.optim.Adam(model.parameters())
    model(x).sum().backward()
    optimizer.step()
    checkpoint = {
        "optimizer": optimizer,
        "loss": nn.CrossEntropyLoss(x),
        "model": model.state_dict(),
    }
    checkpoint["schedule"] = torch.optim.lr_scheduler.StepLR(optimizer, 1)
    checkpoint["best"] = {0.25: x, (1, 2): x, nn.Linear: {"score": x}}
    torch.save(checkpoint, tmp_path / "file")
    expected = {f"model.{name}": each for name, each in model.state_dict().items()}
    assert_close(tensors_in(tmp_path / "file"), expected | {"best.0.25": x}, 0)


def test_a_lone_tensor_and_one_saved_on_a_gpu(tmp_path):
    x = torch.randn(3, 2)
    torch.save(x, tmp_path / "x.pt")
    on_gpu = rewritten(tmp_path / "x.pt", lambda _, b: b.replace(b"\3\0\0\0cpu", b"\6\0\0\0cuda:1"))
    assert b"cuda:1" in zipfile.ZipFile(on_gpu).read("x/data.pkl")
    assert_close(tensors_in(on_gpu), {"0": x}, 0)


def test_nothing_in_the_file_is_run(tmp_path):
    class Runs:
        def __reduce__(self):
            return os.mkdir, (str(tmp_path / "ran"),)

    torch.save({"x": torch.ones(1), "other": Runs()}, tmp_path / "file")
    assert list(tensors_in(tmp_path / "file")) == ["x"]
    assert not (tmp_path / "ran").exists()


@pytest.mark.parametrize("kind", ["whole", "nested", "old"])
def test_the_advice_works(kind, tmp_path):
    model, path = nn.Sequential(nn.Linear(2, 3), nn.BatchNorm1d(3)), tmp_path / 'it\'s "mine".pt'
    content = {"whole": model, "nested": {"it's": [model]}, "old": model.state_dict()}[kind]
    torch.save(content, path, _use_new_zipfile_serialization=kind != "old")
    message = refusal_of(path)
    assert ("before torch 1.6" if kind == "old" else "whole pickled model") in message
    exec(message.splitlines()[-1].strip(), {})
    assert_close(tensors_in(path.with_suffix(".weights.pt")), dict(model.state_dict()), 0)


def test_what_cannot_be_read_is_named(tmp_path):
    path, x = tmp_path / "file", torch.ones(1000)
    doubling = [x]
    for _ in range(60):
        doubling = [doubling, doubling]
    for content, words in [
        ({"s": x.to_sparse()}, "only dense tensors"),
        ({"m": x.to("meta")}, "only dense tensors"),
        ({"a.b": x, "a": {"b": x}}, 'two tensors called "a.b"'),
        (doubling, "bytes of names"),
    ]:
        torch.save(content, path)
        assert words in refusal_of(path)

    torch.save({"x": x}, path)
    for change, words in [
        (lambda name, b: b[:40] if "/data/" in name else b, "within its data"),
        (lambda name, b: b[:40] if name.endswith(".pkl") else b, "ends too early"),
        (lambda name, b: bytes(1 << 24) if "/data/" in name else b, "100 times its size"),
        (lambda name, b: b"big" if name.endswith("byteorder") else b, "big-endian"),
    ]:
        assert words in refusal_of(rewritten(path, change))
    path.write_bytes(path.read_bytes()[:-100])
    assert "cut short" in refusal_of(path)
    path.write_bytes(pickle.dumps([1]))
    assert "bare pickle" in refusal_of(path)


def test_attend_reads_them(tmp_path):
    q = torch.randn(3, 2)
    torch.save({"inputs": {"q": q.T.contiguous().T}, "step": 1, "other": q + 1}, tmp_path / "a.pt")
    torch.save(q, tmp_path / "b.tensor")
    for argument in (f"{tmp_path}/a.pt:inputs.q", tmp_path / "b.tensor"):
        output = json.loads(headwise("attend", "--q", argument, "--json"))["output"]
        assert_close(torch.tensor(output), (q @ q.T / 2**0.5).softmax(-1) @ q)


class Head(nn.Module):
    def __init__(self):
        super().__init__()
        self.linear_q, self.linear_k, self.linear_v = (nn.Linear(16, 4) for _ in range(3))

    def forward(self, x, memory):
        scores = self.linear_q(x) @ self.linear_k(memory).mT / 2
        return scores.softmax(-1) @ self.linear_v(memory)


def module_and_call(kind, norm_first):
    """The probe calls its module in the same way."""
    hidden = torch.ones(5, 5, dtype=torch.bool).triu(1)
    padding = torch.arange(7) >= torch.tensor([[7], [3]])
    options = {"dim_feedforward": 24, "batch_first": True, "norm_first": norm_first}
    if kind == "head":
        return (module := Head()), module
    if kind == "attention":
        module = nn.MultiheadAttention(16, 4, batch_first=True)
        return module, lambda x, memory: module(x, memory, memory, padding)[0]
    if kind == "encoder":
        module = nn.TransformerEncoderLayer(16, 4, **options)
        return module, lambda x, memory: module(x, hidden) + module(memory, None, padding)[:, :1]
    module = nn.TransformerDecoderLayer(16, 4, **options)
    return module, lambda x, memory: module(x, memory, hidden, memory_key_padding_mask=padding)


@pytest.mark.parametrize("form", ["fused", "per-head"])
@pytest.mark.parametrize(
    ("kind", "norm_first"),
    [("head", False), ("attention", False)]
    + [(layer, first) for layer in ("encoder", "decoder") for first in (False, True)],
)
def test_cpp_modules_load_pytorchs_and_match_them(kind, norm_first, form, tmp_path):
    torch.manual_seed(0)
    module, call = module_and_call(kind, norm_first)
    for parameter in module.eval().parameters():
        nn.init.normal_(parameter, std=0.2)
    inputs = {"x": torch.randn(2, 5, 16), "memory": torch.randn(2, 7, 16)}
    settings = {"kind": kind, "form": form, "norm_first": str(norm_first)}
    save_file(inputs, tmp_path / "inputs", settings)
    output = call(*(each.requires_grad_() for each in inputs.values()))
    output.sin().sum().backward()
    gradients = {name: each.grad for name, each in module.named_parameters()}
    checkpoint = {"model": nn.DataParallel(module).state_dict(), "gradients": gradients, "epoch": 3}
    torch.save(checkpoint, tmp_path / "checkpoint.pt")

    probe("load", tmp_path / "inputs", tmp_path / "checkpoint.pt", tmp_path / "results")
    results = load_file(tmp_path / "results")
    assert_close(results["output"], output)
    assert_close([results[name] for name in inputs], [each.grad for each in inputs.values()])
    assert_close(results["gradients"], results["expected_gradients"])

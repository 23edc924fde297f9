"""The Python package, as a whole, and its functions."""

import math
import shutil
import sys

import pytest
from conftest import ROOT, run, torchrun

torch = pytest.importorskip("torch")
import _headwise_launcher as launcher  # noqa: E402
import headwise  # noqa: E402
from test_against_pytorch import assert_close  # noqa: E402
from torch.utils.checkpoint import checkpoint  # noqa: E402

LAUNCH = "from _headwise_launcher import main; main()"  # what `headwise` on the path does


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


@pytest.mark.parametrize(("dtype", "tolerance"), [(torch.float32, 1e-5), (torch.bfloat16, 2e-3)])
def test_decoding_from_more_memory_than_any_cache_holds(dtype, tolerance):
    torch.manual_seed(0)
    k, v = torch.randn(2, 1, 8203, 16, 128, dtype=dtype).transpose(2, 3)
    q = torch.randn(1, 16, 4, 128, dtype=dtype)
    expected = torch.softmax(q.double() @ k.double().mT / 128**0.5, -1) @ v.double()
    for queries in range(1, 5):
        output = headwise.attention(q[:, :, :queries], k, v, backend="flash")
        assert (output - expected[:, :, :queries]).abs().max() < tolerance


def test_mistakes_are_named():
    (x,) = trainable((3, 4))
    with pytest.raises(TypeError, match="is_causal"):
        headwise.attention(x, x, x, is_causal=True)
    with pytest.raises(RuntimeError, match="same width"):
        headwise.attention(x.T, x, x)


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


def test_two_processes_give_the_gradients_of_one(tmp_path):
    import distributed_step

    torchrun(distributed_step.__file__, tmp_path / "gradients")
    module, batch = distributed_step.module_and_batch()
    assert_close(
        torch.load(tmp_path / "gradients"), distributed_step.gradients(module, batch), 1e-7
    )


def copy_of_the_package(folder):
    shutil.copy(launcher.__file__, folder)
    return shutil.copytree(launcher.FOLDER, folder / "headwise", symlinks=True)


def complaint(code, folder):
    return run(sys.executable, "-c", code, cwd=folder, ok=False)


def test_another_torch_is_refused_in_words(tmp_path):
    copy = copy_of_the_package(tmp_path)
    (copy / "build.json").write_text('{"version": "1", "torch": "2.0.0"}')
    for code in ("import headwise", LAUNCH):
        assert "headwise was built for torch 2.0.0" in complaint(code, tmp_path)


def test_without_its_program_the_package_names_what_to_install(tmp_path):
    shutil.rmtree(copy_of_the_package(tmp_path) / "bin")
    for code in ("import headwise; headwise.load('.')", LAUNCH):
        assert "libicu-dev" in complaint(code, tmp_path)


def test_the_package_runs_the_program():
    assert run(sys.executable, "-m", "headwise", "--version").split()[-1] == headwise.__version__
    assert "no-such-run" in run(sys.executable, "-c", LAUNCH, "generate", "no-such-run", ok=False)


@pytest.mark.parametrize(
    ("built_for", "installed", "fits"),
    [
        ("2.14.1+cpu", "2.14.1+cu130", True),
        ("2.14.1", "2.14.10", False),
        ("2.11.0a0+abc.nv26.01", "2.11.0a0+abc.nv26.01", True),
        ("2.11.0a0+abc", "2.11.0a0+def", False),
        ("2.11.0", "2.11.0a0+abc", True),  # LibTorch's CMake files give only the numbers
        ("2.15.0.dev20261201+cpu", "2.15.0.dev20261201+cpu", True),
        ("2.15.0.dev20261201+cpu", "2.15.0.dev20261202+cpu", False),
    ],
)
def test_a_nightly_or_container_build_suits_itself(built_for, installed, fits):
    assert launcher.is_the_same_torch(built_for, installed) == fits


@pytest.mark.parametrize("name", ["transforms", "in_pytorch", "in_transformers"])
def test_the_examples_pass_their_own_checks(name):
    run(sys.executable, ROOT / f"examples/{name}.py")


def test_the_example_learns():
    assert float(run(sys.executable, ROOT / "examples/train_one_module.py").split()[1]) < 0.01

"""The program with --device cuda, on the stand-in. None of this is a result from a GPU."""

import json
import subprocess

import pytest
from conftest import ROOT, STAND_IN, headwise, losses, metrics, stand_in, write_dates
from safetensors import safe_open
from safetensors.numpy import load_file

pytestmark = pytest.mark.usefixtures("tuned")
SMALL = ["--set", "layers=1", "batch=4", "held_out=0.02", "warmup=2"]


def read_checkpoint(directory):
    file = directory / "checkpoint.safetensors"
    return json.loads(safe_open(file, "np").metadata()["headwise.checkpoint"]), load_file(file)


@pytest.fixture
def turing(monkeypatch):
    monkeypatch.setenv("HEADWISE_STAND_IN_CAPABILITY", "75")


def test_a_graphed_run_on_the_second_gpu_follows_the_eager_one_and_opens_on_the_cpu(
    tmp_path, story
):
    train = ["train", "char-fast", "--text", story, "--steps", 30, "--out"]
    start = stand_in(*train, tmp_path / "eager", "--dtype", "float32", "--no-cuda-graph")
    assert "cuda:0 (a stand-in on the CPU), float32, torch backend, no graph:" in start
    printed = stand_in(*train, tmp_path / "graphed", "--device", "cuda:1")
    assert "bfloat16, torch backend, CUDA graph:" in printed and "no graph" not in printed

    eager = losses(tmp_path / "eager")
    assert losses(tmp_path / "graphed") == pytest.approx(eager, abs=0.05)
    assert eager[-1] < eager[0] / 2

    greedy = ["generate", tmp_path / "graphed", "--prompt", "7 ", "--temperature", 0, "--tokens", 9]
    assert stand_in(*greedy, "--device", "cuda:1") == headwise(*greedy, "--device", "cpu")
    assert "entropy" in stand_in("inspect", tmp_path / "graphed", "--prompt", "7 匹の猫")


def test_the_emulated_cuda_kernel_trains_as_the_reference_does(tmp_path, story):
    def train(name, *flags):
        tiny = ["--set", "batch=4", "heads=2", "context=32", "dropout=0.1", "held_out=0.01"]
        recipe = ["char-fast", "--text", story, "--steps", 20, *tiny, "--out", tmp_path / name]
        stand_in("train", *recipe, "--device", "cuda", "--dtype", "bfloat16", *flags)
        return losses(tmp_path / name)

    reference = train("reference", "--backend", "reference")
    eager = train("eager", "--backend", "flash", "--no-cuda-graph")
    assert eager == pytest.approx(reference, abs=0.03)
    assert eager != reference
    assert eager[-1] < 0.6 * eager[0]
    assert train("graphed", "--backend", "flash", "--cuda-graph") == eager


@pytest.mark.usefixtures("turing")
@pytest.mark.parametrize("recipe", sorted(file.stem for file in ROOT.glob("models/*.json")))
def test_every_shipped_recipe_gives_the_same_losses_with_and_without_a_graph(
    recipe, story, story_model, tmp_path
):
    if recipe in ("pairs", "labels"):  # a few long cells give the batches three lengths
        rows = (f"{n:0{100 if n < 10 else 50 if n < 30 else 3}},{n % 3}\n" for n in range(150))
        (tmp_path / "t.csv").write_text("text,label\n" + "".join(rows))
        data = ["--data", tmp_path / "t.csv", *SMALL]
    elif recipe == "fine-tune":
        data = ["--text", story, "--init", story_model]
    else:
        data = ["--text", story, *SMALL, "context=64"] if "char" in recipe else SMALL[:3]
    train = ["train", recipe, "--steps", 16, *data, "--set", "accumulation=2", "--out"]
    printed = stand_in(*train, tmp_path / "default")
    assert "float16, torch backend, CUDA graph:" in printed and "no graph" not in printed
    stand_in(*train, tmp_path / "eager", "--no-cuda-graph")
    assert losses(tmp_path / "default") == losses(tmp_path / "eager")


@pytest.mark.usefixtures("turing")
@pytest.mark.parametrize("recipe", ["char-small", "char-fast"])
def test_before_ampere_a_run_is_in_float16_survives_an_overflow_and_resumes(
    recipe, story, tmp_path, monkeypatch
):
    def train(name, steps, *flags):
        run = ["--text", story, "--steps", steps, "--resume", "--out", tmp_path / name]
        return stand_in("train", recipe, *run, *flags, *SMALL, "decay=none")

    train("exact", 30, "--dtype", "float32")
    assert ", float16, torch backend, CUDA graph:" in train("default", 30)
    assert losses(tmp_path / "default") == pytest.approx(losses(tmp_path / "exact"), abs=0.02)

    monkeypatch.setenv("HEADWISE_STAND_IN_FAULT", "overflow")  # in a process's tenth step
    train("unbroken", 30)
    for steps in (12, 21, 30):
        train("resumed", steps)
    assert losses(tmp_path / "resumed") == losses(tmp_path / "unbroken")
    assert losses(tmp_path / "resumed")[-1] == pytest.approx(
        losses(tmp_path / "exact")[-1], abs=0.2
    )
    header, tensors = read_checkpoint(tmp_path / "resumed")
    assert (header["loss_scale"], header["steps_at_loss_scale"]) == (2048, 20)
    assert tensors["optimizer.token_embedding.steps"] == 29
    assert "Resuming after step 30" in train("resumed", 31, "--device", "cpu")
    assert headwise("generate", tmp_path / "default", "--device", "cpu", "--tokens", 5)


@pytest.mark.parametrize(
    ("fault", "words"),
    [("no-graphs", "built without"), ("capture-memory", "memory"), ("capture-error", "capture")],
)
def test_a_run_that_can_have_no_graph_says_why_and_goes_on(fault, words, tmp_path, monkeypatch):
    train = ["train", "reverse", "--steps", 8, *SMALL[:3], "--out"]
    stand_in(*train, tmp_path / "eager", "--no-cuda-graph")
    monkeypatch.setenv("HEADWISE_STAND_IN_FAULT", fault)
    printed = stand_in(*train, tmp_path / "default")
    assert any(words in line.partition("no graph: ")[2] for line in printed.splitlines())
    assert losses(tmp_path / "default") == losses(tmp_path / "eager")
    assert words in stand_in(*train, tmp_path / "insists", "--cuda-graph", ok=False)


def test_each_run_of_a_sweep_has_a_graph(tmp_path):
    printed = stand_in("sweep", "reverse", "--vary", "heads=1,2", "--steps", 5, "--out", tmp_path)
    assert printed.count("torch backend, CUDA graph:") == 2 and "no graph" not in printed


def test_in_float32_a_gpu_draws_the_rows_and_gets_the_losses_that_a_cpu_does(tmp_path):
    data = write_dates(tmp_path / "dates.csv", 100)
    train = ["train", "pairs", "--data", data, "--steps", 8, "--dtype", "float32", *SMALL]
    train += ["optimizer=adamw", "--out"]
    stand_in(*train, tmp_path / "gpu")
    headwise(*train, tmp_path / "cpu", "--device", "cpu")
    assert losses(tmp_path / "gpu") == pytest.approx(losses(tmp_path / "cpu"), abs=1e-5)


def test_a_gpu_that_libtorch_has_no_code_for_is_left_for_the_cpu(tmp_path, monkeypatch):
    monkeypatch.setenv("HEADWISE_STAND_IN_CAPABILITY", "61")
    train = ["train", "reverse", "--steps", 2, "--out", tmp_path]
    assert "compute capability 6.1" in stand_in(*train, "--device", "cuda", ok=False)
    assert stand_in(*train).startswith("Training on cpu")
    assert len(metrics(tmp_path)) == 2


def test_bench_and_compare_replay_graphs():
    for command in (["bench", "--row", "toy"], ["compare", "--length", 8, "--batch", 2]):
        done = subprocess.run(
            [STAND_IN, *map(str, command), "--seconds", "0"], capture_output=True, text=True
        )
        assert done.returncode == 0 and "include the host's" not in done.stderr


def test_a_backend_that_cannot_run_there_is_refused_before_anything_is_written(
    tmp_path, story_model
):
    for command in (
        ["train", "reverse", "--dtype", "float32", "--out", tmp_path / "run"],
        ["generate", story_model],
        ["inspect", story_model, "--prompt", "sat on"],
    ):
        assert "bfloat16 or float16" in stand_in(*command, "--backend", "flash", ok=False)
    assert not (tmp_path / "run").exists()

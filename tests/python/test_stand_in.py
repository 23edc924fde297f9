"""The program with --device cuda, on the stand-in. None of this is a result from a GPU."""

import pytest
from conftest import BUILD, headwise, metrics, run


def stand_in(*arguments, **options):
    return run(BUILD / "tests" / "headwise-stand-in", *arguments, **options)


def losses(directory):
    return [line["loss"] for line in metrics(directory)]


def test_a_graphed_run_on_the_second_gpu_follows_the_eager_one_and_opens_on_the_cpu(
    tmp_path, story
):
    train = ["train", "char-fast", "--text", story, "--steps", 30, "--out"]
    start = stand_in(*train, tmp_path / "eager", "--dtype", "float32").splitlines()[0]
    assert "cuda:0 (a stand-in on the CPU), float32, torch backend" in start
    graphed = ["--device", "cuda:1", "--cuda-graph"]
    assert "bfloat16" in stand_in(*train, tmp_path / "graphed", *graphed).splitlines()[0]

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
    eager = train("eager", "--backend", "flash")
    assert eager == pytest.approx(reference, abs=0.03)
    assert eager != reference
    assert eager[-1] < 0.6 * eager[0]
    assert train("graphed", "--backend", "flash", "--cuda-graph") == eager


def test_a_gpu_before_ampere_trains_in_float32(tmp_path, story, monkeypatch):
    monkeypatch.setenv("HEADWISE_STAND_IN_CAPABILITY", "75")
    output = stand_in("train", "char-fast", "--text", story, "--steps", 2, "--out", tmp_path)
    assert "float32" in output.splitlines()[0]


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

"""`headwise tune` on the stand-in. The kernel runs on the emulator, and the times are made up."""

import json
import re
import shutil
import subprocess

import pytest
from conftest import STAND_IN, headwise, losses, stand_in

TINY = ["--set", "layers=1", "batch=2", "context=32", "held_out=0.01", "warmup=2"]


@pytest.fixture(autouse=True)
def profiles(tmp_path, monkeypatch):
    """Where the profiles go. The kernel wins every call."""
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    monkeypatch.setenv("HEADWISE_STAND_IN_KERNEL_WINS", "all")
    return tmp_path / "cache/headwise/profiles"


@pytest.fixture
def train(story, tmp_path):
    def run(name, steps, *flags):
        where = ["--text", story, "--out", tmp_path / name, "--steps", steps]
        command = map(str, [STAND_IN, "train", "char-small", *where, *flags, *TINY])
        done = subprocess.run(command, capture_output=True, text=True, timeout=600)
        assert done.returncode == 0, done.stderr
        return done.stdout.splitlines()[0], done.stderr

    return run


def test_with_no_flags_a_run_tunes_once_and_is_a_graph_on_our_kernel(
    train, profiles, tuned_cache, tmp_path
):
    start, notes = train("default", 20)
    assert "bfloat16, flash backend, CUDA graph:" in start and "once for this GPU" in notes
    start, notes = train("torch", 20, "--backend", "torch")
    assert "torch backend" in start and not notes
    ours, theirs = losses(tmp_path / "default"), losses(tmp_path / "torch")
    assert ours == pytest.approx(theirs, abs=0.01) and ours != theirs and ours[-1] < ours[0] - 0.5
    assert len(stand_in("generate", tmp_path / "default", "--prompt", "7 ", "--tokens", 9)) > 9

    # By this profile the torch backend is the faster, but a run keeps the one that it began with.
    shutil.copytree(tuned_cache / "headwise/profiles", profiles, dirs_exist_ok=True)
    assert "torch backend" in train("new", 1)[0]
    start, notes = train("default", 21, "--resume")
    assert "flash backend" in start and not notes
    start, notes = train("default", 22, "--resume", "--dtype", "float32")
    assert "torch backend" in start and "cannot keep the backend" in notes


def test_the_profile_is_printed_as_it_is_stored(profiles, monkeypatch):
    monkeypatch.setenv("HEADWISE_STAND_IN_KERNEL_WINS", "padded")
    profile = json.loads(stand_in("tune", "--json"))
    (file,) = profiles.iterdir()
    assert json.loads(file.read_text()) == profile
    assert "a stand-in on the CPU (sm_90), LibTorch 2." in profile["key"] and not profile["fault"]
    wins = [row["kind"] for row in profile["rows"] if row["both_ms"]["flash"] < 1]
    assert len(profile["rows"]) == 63 and wins == ["padded"] * 9


@pytest.mark.parametrize(
    ("fault", "words"), [("kernel-wrong", "the output is wrong"), ("kernel-crash", "it crashed")]
)
def test_a_faulty_kernel_is_caught_and_training_finishes_without_it(
    fault, words, train, profiles, tmp_path, monkeypatch
):
    monkeypatch.setenv("HEADWISE_STAND_IN_FAULT", fault)
    start, report = train("first", 8)
    assert "torch backend, CUDA graph" in start and len(losses(tmp_path / "first")) == 8
    for part in (words, "bug report", "sm_90", "LibTorch", "BFloat16 at width 32"):
        assert part in report
    assert train("second", 1) == (start, "")
    assert words in stand_in("tune", ok=False)
    named = ["train", "reverse", "--backend", "flash", "--out", tmp_path / "named"]
    assert words in stand_in(*named, ok=False)

    (file,) = profiles.iterdir()
    file.write_text(file.read_text()[:-9])  # a damaged profile is none, and is made again
    assert train("third", 1) == (start, report)


def test_a_kernel_that_hangs_is_caught(monkeypatch):
    monkeypatch.setenv("HEADWISE_STAND_IN_FAULT", "kernel-hang")
    assert "it hung for 1 s" in stand_in("tune", "--timeout", 1, ok=False)


def test_a_gpu_that_is_short_of_memory_is_not_blamed_on_the_kernel(train, profiles, monkeypatch):
    monkeypatch.setenv("HEADWISE_STAND_IN_FAULT", "kernel-memory")
    start, notes = train("run", 1)
    assert "torch backend" in start and "too little free memory" in notes
    assert not profiles.exists()


def test_a_cache_that_cannot_be_written_does_not_stop_a_run(train, tmp_path, monkeypatch):
    monkeypatch.setenv("HEADWISE_STAND_IN_FAULT", "kernel-crash")
    (tmp_path / "cache").touch()
    start, notes = train("run", 1)
    assert "torch backend" in start and "cannot store the profile" in notes


def test_there_is_nothing_to_tune_on_a_cpu():
    assert "need a GPU" in json.loads(headwise("tune", "--device", "cpu", "--json"))["unavailable"]


@pytest.mark.parametrize("recipe", ["char-fast", "char-gpu", "char-gpu-fast"])
def test_before_ampere_the_layers_are_tuned_and_follow_the_unfused_losses(
    recipe, story, tmp_path, monkeypatch
):
    """Without dropout, whose patterns differ, or a spike in the loss, which magnifies rounding."""
    monkeypatch.setenv("HEADWISE_STAND_IN_CAPABILITY", "75")
    for wins, way in [("all", "fused"), ("", "torch")]:
        monkeypatch.setenv("HEADWISE_STAND_IN_KERNEL_WINS", wins)
        table = stand_in("tune")
        assert "8.0 or later" in table and len(re.findall(rf"\d +{way}\n", table)) == 5
        where = ["--text", story, "--out", tmp_path / way, "--steps", 20]
        start = stand_in("train", recipe, *where, *TINY, "layers=2", "dropout=0", "warmup=15")
        assert "float16, torch backend, CUDA graph" in start
    ours, theirs = losses(tmp_path / "fused"), losses(tmp_path / "torch")
    assert ours == pytest.approx(theirs, abs=0.01) and ours != theirs and ours[-1] < ours[0] - 0.5

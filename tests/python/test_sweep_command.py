"""`headwise sweep`, against the runs that `train` makes one at a time."""

import json
import signal
import statistics
import subprocess
from xml.etree import ElementTree

import pytest
from conftest import PROGRAM, headwise, metrics, refusal

SMALL = [
    "reverse",
    "--device",
    "cpu",
    "--set",
    "layers=1",
    "d_model=16",
    "eval_every=4",
    "warmup=0",
]


def combinations(directory):
    return json.loads((directory / "sweep.json").read_text())["combinations"]


def test_each_combination_is_trained_as_train_would(tmp_path):
    varied = ["--vary", "num_heads=1,3", "--vary", "scaled=on,off", "--seeds", 2]
    flags = [*SMALL, "d_k=4", "--steps", 8]
    output = headwise("sweep", *flags, *varied, "--out", tmp_path)
    found = combinations(tmp_path)
    expected = [{"heads": heads, "scaled": scaled} for heads in (1, 3) for scaled in ("on", "off")]
    assert [each["settings"] for each in found] == expected

    losses = []
    for seed in (1, 2):
        alone = tmp_path / f"alone-{seed}"
        headwise("train", *flags, "--set", "heads=3", "scaled=off", "--seed", seed, "--out", alone)
        losses.append(metrics(alone)[-1]["val_loss"])
    assert [run["loss"] for run in found[3]["runs"]] == losses
    mean, spread = statistics.mean(losses), statistics.stdev(losses)
    assert found[3]["loss"] == pytest.approx({"mean": mean, "spread": spread})
    assert f"{mean:.4f} ± {spread:.4f}" in output and "accuracy, %" in output
    chart = ElementTree.parse(tmp_path / "sweep.svg")
    assert len({curve.get("stroke-dasharray") for curve in chart.findall("{*}polyline")}) == 4
    assert "heads=3,scaled=off" in chart.getroot().itertext()
    assert headwise("generate", tmp_path / found[3]["runs"][0]["directory"], "--tokens", 1)


def test_a_stopped_sweep_continues(tmp_path):
    flags = ["sweep", *SMALL, "--steps", 200, "--vary", "heads=1,2,4"]
    command = [PROGRAM, *map(str, flags), "--out", tmp_path / "stopped"]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as process:
        assert "heads=2/seed=1\n" in process.stdout
        process.send_signal(signal.SIGINT)
        assert "same command to continue" in process.stdout.read()
    assert process.returncode == 128 + signal.SIGINT
    first = metrics(tmp_path / "stopped/heads=1/seed=1")
    for name in ("stopped", "whole"):
        headwise(*flags, "--out", tmp_path / name)
    assert metrics(tmp_path / "stopped/heads=1/seed=1") == first  # whose times show no second run
    stopped, whole = (combinations(tmp_path / name) for name in ("stopped", "whole"))
    assert [each["loss"] for each in stopped] == [each["loss"] for each in whole]


def test_only_equal_and_whole_runs_share_a_table(tmp_path):
    def sweep(varied, steps, *settings):
        return ["sweep", *SMALL, *settings, "--steps", steps, "--vary", varied, "--out", tmp_path]

    headwise(*sweep("heads=1,2", 4))
    before = (tmp_path / "sweep.json").read_text()
    assert "train.steps was 4 and is now 8" in refusal(*sweep("heads=1,2,4", 8))
    assert "train.learning_rate was" in refusal(*sweep("heads=4,1,2", 4, "learning_rate=1e-4"))
    assert "another sweep" in refusal(*sweep("scaled=on,off", 4))
    assert "another sweep" in refusal(*sweep("heads=1,4", 4))
    assert (tmp_path / "sweep.json").read_text() == before and not (tmp_path / "heads=4").exists()
    headwise(*sweep("heads=1,2,4", 4))

    (tmp_path / "heads=2/seed=1/metrics.jsonl").unlink()
    assert "heads=2/seed=1 is damaged" in refusal(*sweep("heads=1,2,4", 4))
    first = ["heads=1", "--steps", 8, "--out", tmp_path / "heads=1/seed=1", "--resume"]
    headwise("train", *SMALL, *first)
    assert "changed on the way" in refusal(*sweep("heads=1,2,4", 8))


def test_a_text_is_read_once_and_divergence_is_a_result(story, tmp_path):
    flags = ["char-small", "--text", "-", "--steps", 5, "--set", "layers=1", "width=16"]
    varied = ["--vary", "learning_rate=0.01,1e30"]
    output = headwise("sweep", *flags, *varied, "--out", tmp_path, input=story.read_text())
    calm, wild = combinations(tmp_path)
    assert calm["loss"]["spread"] is None and calm["accuracy"] is None
    assert wild["diverged"] == 1 and wild["loss"] is None and "1 of 1" in output
    assert "never reaches the full learning rate" in output and "accuracy" not in output


@pytest.mark.parametrize(
    ("varied", "words"),
    [
        ("heads=2,3", "cannot train heads=3: model.heads must divide"),
        ("heads=2,two", "whole number"),
        ("scaled=on,true", "repeats an earlier one"),
        ("width=8,16", "cannot also be set"),
        ("haeds=1", "did you mean model.heads"),
        ("seed=1,2", "--seeds"),
        ("heads", "KEY=VALUE"),
        ("heads=", "heads"),
    ],
)
def test_a_mistake_is_found_before_any_training(varied, words, tmp_path):
    assert words in refusal("sweep", *SMALL, "--vary", varied, "--out", tmp_path / "out")
    assert not (tmp_path / "out").exists()

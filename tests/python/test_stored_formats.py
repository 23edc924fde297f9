"""What users stored with a released version must open in every later one.

The folders tests/train/version-* were written by those format versions. Never regenerate them.
"""

import json
import shutil

import pytest
from conftest import ROOT, headwise, losses, metrics, refusal

VERSION_1 = ROOT / "tests/train/version-1"


def test_a_version_1_model_still_answers():
    flags = ["--prompt", "fad>", "--tokens", 3, "--temperature", 0]
    assert headwise("generate", VERSION_1, *flags) == "fad>daf\n"


def test_a_version_1_run_resumes_as_it_did_then(tmp_path):
    run = shutil.copytree(VERSION_1, tmp_path / "run")
    headwise(
        "train", run / "recipe.json", "--out", run, "--resume", "--steps", 124, "--device", "cpu"
    )
    assert metrics(run)[:120] == metrics(VERSION_1)
    assert losses(run)[120:] == pytest.approx([0.03857, 0.06871, 0.10449, 0.02266], abs=2e-5)


def test_a_version_2_run_of_per_head_attention_under_muon_resumes(tmp_path):
    stored = ROOT / "tests/train/version-2-per-head"
    run = shutil.copytree(stored, tmp_path / "run")
    headwise(
        "train", run / "recipe.json", "--out", run, "--resume", "--steps", 60, "--device", "cpu"
    )
    assert metrics(run)[:30] == metrics(stored)
    assert metrics(run)[-1]["val_loss"] < 0.9 * metrics(stored)[-1]["val_loss"]


def test_a_version_2_run_keeps_its_texts_their_encoding_and_its_held_out_end(tmp_path):
    """It detected a code page, took a file manager's file, and held out the end of all three."""
    folder = shutil.copytree(ROOT / "tests/train/version-2-texts", tmp_path / "copy")
    train = [
        "train",
        "recipe.json",
        "--text",
        "books",
        "--out",
        "run",
        "--resume",
        "--device",
        "cpu",
    ]
    assert "resumes once --encoding names" in refusal(*train, cwd=folder)
    for steps in (7, 8):
        headwise(*train, "--encoding", "cp1252", "--steps", steps, cwd=folder)
    last = metrics(folder / "run")[-1]
    assert (last["loss"], last["val_loss"]) == pytest.approx((3.36547, 3.39310), abs=2e-5)


def test_a_version_2_run_keeps_the_rows_that_it_guessed(tmp_path):
    """It learned the labels from the column `id`, with far and Far as two."""
    folder = shutil.copytree(ROOT / "tests/train/version-2-guessed", tmp_path / "copy")
    held_out = (folder / "run/held_out.jsonl").read_text()
    train = ["train", "recipe.json", "--data", "table.csv", "--out", "run", "--device", "cpu"]
    for steps in (7, 8):
        headwise(*train, "--resume", "--steps", steps, cwd=folder)
    last = metrics(folder / "run")[-1]
    assert (last["loss"], last["val_loss"]) == pytest.approx((1.27272, 2.11188), abs=2e-5)
    assert list(folder.rglob("held_out.jsonl")) == [folder / "run/held_out.jsonl"]
    assert (folder / "run/held_out.jsonl").read_text() == held_out


@pytest.mark.parametrize("name", [["reverse"], []])
def test_a_run_goes_on_with_the_recipe_that_it_stored(name, tmp_path):
    """As a run of a shipped recipe does once that has changed."""
    run = shutil.copytree(VERSION_1, tmp_path / "run")
    flags = ["--out", run, "--resume", "--device", "cpu"]
    output = headwise("train", *name, *flags, "--steps", 124)
    assert ("the recipe that it stored" in output) == bool(name)
    assert losses(run)[120:] == pytest.approx([0.03857, 0.06871, 0.10449, 0.02266], abs=2e-5)
    assert "Resuming after step 124" in headwise("train", *name, *flags) and len(losses(run)) == 124
    assert "data.task was" in refusal("train", "sort", *flags)


@pytest.mark.parametrize(
    ("task", "prompt", "answer", "loss", "next_losses"),
    [
        ("pairs", "abca", "ACBA\n", 0.020731, [0.12463, 0.11734, 0.13080]),
        ("labels", "a bad film", "down\t0.9660\n", 0.021910, [0.05003, 0.02256, 0.06368]),
    ],
)
def test_a_version_2_model_of_a_table_answers_and_resumes(
    task, prompt, answer, loss, next_losses, tmp_path
):
    folder = shutil.copytree(ROOT / f"tests/train/version-2-{task}", tmp_path / "copy")
    assert headwise("generate", "run/best", "--prompt", prompt, cwd=folder) == answer
    scores = json.loads(headwise("eval", "run", "--data", "table.csv", "--json", cwd=folder))
    assert scores["loss"] == pytest.approx(loss, abs=2e-6)
    steps = len(metrics(folder / "run"))
    train = ["train", "recipe.json", "--data", "table.csv", "--out", "run", "--device", "cpu"]
    headwise(*train, "--resume", "--steps", steps + 3, cwd=folder)
    assert losses(folder / "run")[steps:] == pytest.approx(next_losses, abs=2e-5)


def test_the_first_stored_model_of_pairs_still_answers_and_resumes(tmp_path):
    model = shutil.copytree(ROOT / "tests/train/version-2", tmp_path / "run")
    assert headwise("generate", model, "--prompt", "cab") == "b a c\n"
    flags = ["--data", model / "table.csv", "--out", model, "--resume", "--device", "cpu"]
    headwise("train", model / "recipe.json", *flags, "--steps", 62)
    assert losses(model)[60:] == pytest.approx([0.19511, 0.16575], abs=2e-5)

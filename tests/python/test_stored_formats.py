"""What users stored with a released version must open in every later one.

tests/train/version-1 and version-2-per-head were written by those format versions. Never
regenerate them.
"""

import shutil

import pytest
from conftest import ROOT, headwise, metrics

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
    losses = [line["loss"] for line in metrics(run)[120:]]
    assert losses == pytest.approx([0.03857, 0.06871, 0.10449, 0.02266], abs=2e-5)


def test_a_version_2_run_of_per_head_attention_under_muon_resumes(tmp_path):
    stored = ROOT / "tests/train/version-2-per-head"
    run = shutil.copytree(stored, tmp_path / "run")
    headwise(
        "train", run / "recipe.json", "--out", run, "--resume", "--steps", 60, "--device", "cpu"
    )
    assert metrics(run)[:30] == metrics(stored)
    assert metrics(run)[-1]["val_loss"] < 0.9 * metrics(stored)[-1]["val_loss"]


@pytest.mark.parametrize("first", [ROOT / "models/earlier/char-fast/1.json", "char-fast"])
def test_a_run_keeps_the_edition_of_a_recipe_that_it_began_with(first, story, tmp_path):
    flags = ["--text", story, "--set", "layers=1", "bias=false", "--device", "cpu", "--out"]
    for name, second in {"by-name": "char-fast", "by-file": first}.items():
        headwise("train", first, *flags, tmp_path / name, "--steps", 4)
        headwise("train", second, *flags, tmp_path / name, "--steps", 8, "--resume")
    for file in ("model.json", "model.safetensors"):
        assert (tmp_path / "by-name" / file).read_bytes() == (
            tmp_path / "by-file" / file
        ).read_bytes()

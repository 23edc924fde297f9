"""No command harms a file that it did not write, or trusts one that is damaged."""

import json
import os
import pty
import shutil
import subprocess

import numpy as np
import pytest
from conftest import PROGRAM, headwise, refusal, said
from safetensors import safe_open
from safetensors.numpy import load_file, save_file


@pytest.fixture
def model(story_model, tmp_path):
    return shutil.copytree(story_model, tmp_path / "model")


def contents(folder):
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file()}


def crc64(data):
    crc = 0
    for byte in data:
        crc ^= byte
        for _ in range(8):
            crc = crc >> 1 ^ (0x95AC9329AC4BC9B5 if crc & 1 else 0)
    return f"{crc:016x}"


def test_the_checksum_is_as_the_docs_define_it(tmp_path):
    headwise("attend", "--q", "1,0;0,1", "--out", tmp_path / "steps.safetensors")
    tensors = sorted(load_file(tmp_path / "steps.safetensors").items())
    lines = "\n".join(f"{name} {crc64(tensor.tobytes())}" for name, tensor in tensors)
    with safe_open(tmp_path / "steps.safetensors", "np") as file:
        assert file.metadata()["headwise.checksum"] == crc64(lines.encode())


def test_a_damaged_run_is_refused_and_left_as_it_is(story, model):
    for name in ("checkpoint.safetensors", "model.safetensors"):
        with (model / name).open("r+b") as file:
            file.seek((model / name).stat().st_size // 2)
            file.write(bytes(4096))
    before = contents(model)
    resume = ["train", "char-fast", "--text", story, "--out", model, "--steps", 81, "--resume"]
    assert "checkpoint.safetensors is damaged" in refusal(*resume)
    assert "model.safetensors is damaged" in refusal("generate", model)
    assert contents(model) == before


@pytest.mark.parametrize("name", ["model.safetensors", "model.json", "best/model.safetensors"])
def test_resuming_overwrites_no_edit(name, story, model):
    if name == "model.json":
        description = json.loads((model / name).read_text())
        description["recipe"]["model"]["window"] = 4
        (model / name).write_text(json.dumps(description))
    else:
        save_file({key: 2 * x for key, x in load_file(model / name).items()}, model / name)
    before = contents(model)
    resume = ["train", "char-fast", "--text", story, "--out", model, "--steps", 81, "--resume"]
    assert f"{name} was edited" in refusal(*resume)
    assert contents(model) == before


@pytest.mark.parametrize("resume", [[], ["--resume"]])
def test_a_new_run_leaves_a_best_model_that_was_kept(resume, story_model, tmp_path):
    before = contents(shutil.copytree(story_model / "best", tmp_path / "best"))
    assert "move what is there" in refusal("train", "reverse", "--out", tmp_path, *resume)
    assert contents(tmp_path) == before


def test_weights_that_are_not_finite_are_refused_by_every_command(story, model, dates_model):
    pairs = shutil.copytree(dates_model, model.parent / "pairs")
    for folder, value in ((model, np.nan), (pairs, np.inf)):
        weights = load_file(folder / "model.safetensors")
        weights[max(weights)].flat[0] = value
        save_file(weights, folder / "model.safetensors")
    for command in (
        ["generate", model],
        ["generate", pairs, "--prompt", "May 1, 2000"],
        ["inspect", model, "--prompt", "sat"],
        ["eval", model, "--text", story],
        ["export", model, "--out", model.parent / "out"],
        ["train", "--init", model, "--text", story, "--out", model.parent / "out"],
    ):
        assert "not finite" in refusal(*command)


def test_an_output_is_checked_before_the_work(model, tmp_path):
    (tmp_path / "q.csv").write_text("1,0\n0,1\n")
    (tmp_path / "link.safetensors").symlink_to("q.csv")
    (tmp_path / "link.html").symlink_to(model / "model.json")
    before = contents(tmp_path)
    inspect = ["inspect", model, "--prompt", "sat", "--out"]
    for command, words in (
        (["attend", "--q", "q.csv", "--out", "q.csv"], "an input"),
        (["attend", "--q", "q.csv", "--out", "link.safetensors"], "an input"),
        (["attend", "--q", "1", "--out", "steps.NPY"], "extension .safetensors"),
        ([*inspect, model / "model.safetensors"], "extension .html"),
        ([*inspect, "link.html"], "extension .html"),
        ([*inspect, "absent/page.html"], "does not exist"),
        (["bench", "--svg", "chart.png"], "extension .svg"),
        (["compare", "--svg", "absent/chart.svg"], "does not exist"),
    ):
        result = subprocess.run([PROGRAM, *command], cwd=tmp_path, capture_output=True, text=True)
        assert (result.returncode, result.stdout) == (1, "") and words in result.stderr
    assert contents(tmp_path) == before


@pytest.mark.parametrize("name", ["metrics.jsonl", "tokenizer.json", "loss.svg"])
@pytest.mark.parametrize("resume", [[], ["--resume"]])
def test_a_run_replaces_no_other_tools_file(name, resume, story, small_llama, tmp_path):
    (tmp_path / name).write_text('{"epoch": 1, "step": 1}\n')
    before = contents(tmp_path)
    flags = ["--text", story, "--out", tmp_path, "--steps", 1, *resume]
    message = refusal("train", "--init", small_llama, *flags)
    assert name in message and "no run wrote" in message
    assert contents(tmp_path) == before


def test_control_codes_are_shown_as_text_on_a_terminal_alone(tmp_path):
    (tmp_path / "text").write_text("\x1b]0;hi\x07\n" * 500)
    headwise("train", "char-fast", "--text", tmp_path / "text", "--out", tmp_path, "--steps", 30)
    command = ["generate", tmp_path, "--prompt", "\x1b]", "--tokens", "14", "--temperature", "0"]
    assert headwise(*command) == "\x1b]0;hi\x07\n" * 2 + "\n"
    reader, terminal = pty.openpty()
    subprocess.run([PROGRAM, *command], stdout=terminal, check=True)
    shown = b""
    while shown.count(b"\n") < 3:
        shown += os.read(reader, 1000)
    assert shown.decode().split() == ["␛]0;hi␇"] * 2


def test_no_control_code_of_a_path_a_flag_or_a_token_is_printed(tmp_path):
    (tmp_path / "text").write_text("a\x9bb\x7f\n" * 500)
    run, escape = tmp_path / "run\x1b[2J", "\x1b[2J"
    train = ["train", "char-small", "--text", tmp_path / "text", "--steps", 1, "--set", "layers=1"]
    printed = [
        headwise(*train, "--out", run).splitlines()[-1],
        refusal("train", escape, "--" + escape),
    ]
    printed += [refusal("eval", escape), headwise("export", run, "--out", tmp_path / escape)]
    printed += said("inspect", run, "--prompt", "a\x9bb\x7f", "--json")
    assert json.loads(printed[-2])["tokens"] == list("a\x9bb\x7f")
    assert not set("\x1b\x9b\x7f") & set("".join(printed))

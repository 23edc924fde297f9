"""What a run keeps so that nothing is typed twice: its flags, its snapshots and its chart."""

import json
import shutil
import subprocess
import tempfile
import time

import pytest
from conftest import PROGRAM, headwise, losses, metrics, refusal, write_dates

SMALL = ["--set", "layers=1", "width=16", "batch=4", "decay=none", "warmup=0", "--threads", 1]


@pytest.fixture(params=["text", "table", "base"])
def flags(request, story, story_model, tmp_path):
    """For a run that starts in `tmp_path`, on files that only its flags can read."""
    (tmp_path / "text").write_bytes(story.read_text().encode("utf-16-le"))
    (tmp_path / "rows").write_text("junk\n" + "".join(f"{n};x;{n % 7}\n" for n in range(300)))
    (tmp_path / "base").symlink_to(story_model)
    text = ["--text", "text", "--encoding", "utf-16le"]
    table = ["--data", "rows", "--skip", 1, "--no-headings", "--columns", "1,3"]
    return {
        "text": ["char-fast", *text, "--dtype", "bfloat16", *SMALL],
        "table": ["labels", *table, "--separator", "semicolon", *SMALL],
        "base": ["--init", "base", *text, SMALL[0], *SMALL[3:]],
    }[request.param]


def test_a_run_resumes_and_is_scored_with_nothing_retyped(flags, tmp_path):
    headwise("train", *flags, "--steps", 6, "--out", "whole", cwd=tmp_path)
    headwise("train", *flags, "--steps", 2, "--out", "parts", "--snapshot-every", 2, cwd=tmp_path)
    parts = tmp_path / "parts"
    first = json.loads(headwise("eval", parts, "--json"))
    assert first["loss"] == pytest.approx(metrics(parts)[-1]["val_loss"], rel=0.01)
    for steps in (4, 6):
        assert "1 thread" in headwise("resume", parts, "--steps", steps)
    assert losses(parts) == losses(tmp_path / "whole")

    snapshots = sorted((parts / "snapshots").iterdir())
    assert [each.name for each in snapshots] == ["step-000002", "step-000004", "step-000006"]
    assert json.loads(headwise("eval", snapshots[0], "--json")) == first
    assert not [*parts.glob("snapshots/*/held_out.jsonl")]


def test_data_that_has_moved_or_changed_is_named(story, tmp_path):
    text, run = shutil.copy(story, tmp_path / "text"), tmp_path / "run"
    headwise("train", "char-fast", "--text", text, "--out", run, "--steps", 1, *SMALL)
    moved = text.rename(tmp_path / "moved")
    for command in ("resume", "eval"):
        assert f"{text}, which is no longer there" in refusal(command, run)
    headwise("resume", run, "--text", moved, "--steps", 2)
    headwise("eval", run)
    moved.write_text(story.read_text()[::-1])
    assert "has changed" in refusal("eval", run)
    assert "different run" in refusal("resume", run)


def test_what_cannot_be_read_again_is_asked_for(tmp_path):
    rows = write_dates(tmp_path / "rows", 50).read_bytes()
    headwise("train", "pairs", "--data", "-", "--out", tmp_path / "run", "--steps", 1, input=rows)
    assert "--data" in refusal("resume", tmp_path / "run")
    assert "no checkpoint" in refusal("resume", tmp_path / "absent")
    assert not (tmp_path / "absent").exists()


@pytest.mark.parametrize("name", ["/dev/stdin", "/dev/fd/0", "/proc/self/fd/0"])
def test_a_descriptor_is_not_taken_for_the_file_behind_it(name, story, tmp_path):
    flags = ["train", "char-fast", "--text", name, "--out", tmp_path, "--steps", 1, *SMALL]
    with story.open() as text:
        subprocess.run([PROGRAM, *map(str, flags)], stdin=text, check=True)
    assert "--text" in refusal("resume", tmp_path)


def test_a_file_in_shared_memory_is_read_again(story, tmp_path):
    with tempfile.TemporaryDirectory(dir="/dev/shm") as folder:
        text = shutil.copy(story, folder)
        headwise("train", "char-fast", "--text", text, "--out", tmp_path, "--steps", 1, *SMALL)
        headwise("resume", tmp_path, "--steps", 2)
    assert len(losses(tmp_path)) == 2


def test_no_other_runs_snapshot_is_taken_for_this_ones(tmp_path):
    (tmp_path / "snapshots/step-000002").mkdir(parents=True)
    flags = ["reverse", "--out", tmp_path, "--steps", 2, "--snapshot-every", 2]
    assert "is not a snapshot of this run" in refusal("train", *flags)


def test_the_chart_is_drawn_on_the_way_and_is_no_bar_to_resuming(tmp_path):
    flags = ["train", "reverse", "--out", tmp_path, "--set", "eval_every=0", "--save-every", 0]
    command = [PROGRAM, *map(str, flags), "--steps", "100000000"]
    with subprocess.Popen(command, stdout=subprocess.DEVNULL) as process:
        for _ in range(1200):
            if (tmp_path / "loss.svg").exists() or process.poll() is not None:
                break
            time.sleep(0.1)
        process.kill()
    assert (tmp_path / "loss.svg").exists()
    assert not (tmp_path / "checkpoint.safetensors").exists()
    headwise(*flags, "--resume", "--steps", 2)


@pytest.mark.parametrize("setting", ["positions=alibi", "positions=none", "task=reverse"])
def test_a_setting_drops_the_fields_that_it_makes_moot(setting, story, tmp_path):
    recipe = tmp_path / "recipe.json"
    fields = {"data": {"held_out": 0.2}, "model": {"positions": "rotary", "rotary_base": 50}}
    recipe.write_text(json.dumps(fields))
    data = [] if "task" in setting else ["--text", story]
    flags = ["train", recipe, *data, "--steps", 1, "--set", setting]
    headwise(*flags, "--out", tmp_path / "run")
    asked = "held_out=0.3" if "task" in setting else "rotary_base=60"
    assert asked.split("=")[0] in refusal(*flags, asked, "--out", tmp_path / "refused")

"""Memory stays near what the job needs, and a limit is checked before it is spent."""

import json
import subprocess
import sys

import pytest
from conftest import PROGRAM, write_dates
from test_tables import start


def peak(*arguments):
    """The megabytes that the program held at the most, its status, and all that it said."""
    # A process inherits its parent's peak, so a small one stands between.
    code = "import os, sys; _, status, used = os.wait4(os.spawnv(1, sys.argv[1], sys.argv[1:]), 0)"
    code += "; print(used.ru_maxrss, os.waitstatus_to_exitcode(status))"
    command = [sys.executable, "-S", "-c", code, PROGRAM, *map(str, arguments)]
    text = subprocess.check_output(command, stderr=subprocess.STDOUT, text=True)
    kilobytes, status = map(int, text.split()[-2:])
    return kilobytes / 1e3, status, text


@pytest.fixture(scope="module")
def idle(tmp_path_factory):
    """What a run takes with next to no data."""
    folder = tmp_path_factory.mktemp("idle")
    return peak(*start("pairs", write_dates(folder / "t.csv", 50), folder / "run", "--steps", 1))[0]


MANY_KEYS = {"text": "a", "label": "b"} | {f"k{n}": 0 for n in range(998)}
TABLES = {
    "a long cell": (lambda: "text,label\n" + "a" * (20 << 20) + ",b\n", "line 2: a cell has"),
    "many commas": (lambda: "text,label\na,b" + "," * (30 << 20) + "c\n", "more than 65536 cells"),
    "many keys": (lambda: json.dumps(MANY_KEYS) + '\n{"k997":0}' * 200_000, "line 2"),
}


@pytest.mark.parametrize("name", TABLES)
def test_a_hostile_table_is_refused_in_little_memory(name, idle, tmp_path):
    text, words = TABLES[name]
    (tmp_path / "t").write_text(text())
    megabytes, status, message = peak(*start("pairs", tmp_path / "t", tmp_path / "run"))
    assert status == 1 and words in message and megabytes < idle + 200


def test_a_table_takes_at_most_ten_times_its_size(idle, tmp_path):
    data = write_dates(tmp_path / "t.csv", 350_000)
    flags = ["--steps", 1, "--set", "held_out=0.001"]
    megabytes, status, _ = peak(*start("pairs", data, tmp_path / "run", *flags))
    assert status == 0 and megabytes - idle < 10 * data.stat().st_size / 1e6


def test_a_text_to_fine_tune_on_takes_a_few_bytes_a_character(story, story_model, idle, tmp_path):
    (tmp_path / "long.txt").write_bytes(story.read_bytes() * 2500)
    flags = ["--text", tmp_path / "long.txt", "--steps", 1, "--set", "held_out=0.0001", "batch=1"]
    megabytes, status, _ = peak("train", "--init", story_model, *flags, "--out", tmp_path / "run")
    assert status == 0 and megabytes - idle < 4 * 2500 * len(story.read_text()) / 1e6


def test_many_labels_and_one_long_cell_are_not_too_large(tmp_path):
    rows = "".join(f"w{n},c{n % 8000}\n" for n in range(16_000))
    (tmp_path / "t.csv").write_text("text,label\n" + rows + "w" * 4000 + ",c0\n")
    flags = ["--steps", 1, "--set", "batch=256", "held_out=0.01"]
    assert peak(*start("labels", tmp_path / "t.csv", tmp_path / "run", *flags))[1] == 0


def test_a_sweep_checks_its_combinations_in_the_memory_of_one(idle, tmp_path):
    rates = ",".join(f"{n}e-5" for n in [*range(1, 200), -1])
    flags = ["--vary", f"learning_rate={rates}", "--out", tmp_path]
    megabytes, _, message = peak("sweep", "reverse", *flags)
    assert "learning_rate=-1e-5" in message and megabytes < idle + 300


def test_a_module_for_each_of_a_million_heads_is_refused(tmp_path):
    flags = ["--set", "attention=per-head", "heads=1000000", "d_k=1", "width=2", "batch=1"]
    assert "a module for each head" in peak("train", "reverse", *flags, "--out", tmp_path)[2]

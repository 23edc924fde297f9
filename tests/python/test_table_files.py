"""Tables as people and their tools save them: each is read exactly, or refused by name."""

import csv
import gzip
import json
import random
import subprocess

import pandas as pd
import pytest
from conftest import ROOT, headwise, probe, refusal
from test_tables import held_out, start

CASES = json.loads((ROOT / "tests/data/training_tables.json").read_text())["cases"]
FLAGS = ("--columns", "--headings", "--encoding", "--separator", "--alike-labels")


def rows_in(*paths):
    """For each file its rows, or else its refusal."""
    return [json.loads(line) for line in probe("rows", *paths).splitlines()]


@pytest.mark.parametrize("name", CASES)
def test_a_saved_table_comes_out_right(name, tmp_path):
    case = CASES[name]
    path = tmp_path / case["file"]
    path.write_bytes(case["text"].encode(case.get("encoding", "utf-8")))
    if case["may_refuse"]:
        message = refusal(*start(case["recipe"], path, tmp_path / "run"))
        assert any(flag in message for flag in FLAGS)
    else:
        assert rows_in(path) == [case["right"]]


def by_csv(**options):
    def write(frame, path):
        with path.open("w", newline="", encoding="utf-8") as file:
            csv.writer(file, **options).writerows([frame.columns, *frame.to_numpy().tolist()])

    return write


def by_json(dumps):
    return lambda frame, path: path.write_text(dumps(frame.to_dict("records")), encoding="utf-8")


WRITERS = {
    "plain.csv": by_csv(),
    "quoted.csv": by_csv(quoting=csv.QUOTE_ALL),
    "semicolons.csv": by_csv(delimiter=";"),
    "tabs.tsv": by_csv(dialect="excel-tab"),
    "tabs.txt": by_csv(dialect="excel-tab"),
    "lines.jsonl": by_json(lambda rows: "\n".join(map(json.dumps, rows))),
    "sorted.jsonl": by_json(lambda rows: "\n".join(json.dumps(x, sort_keys=True) for x in rows)),
    "list.json": by_json(json.dumps),
    "indented.json": by_json(lambda rows: json.dumps(rows, indent=2, ensure_ascii=False)),
    "lists.json": lambda frame, path: path.write_text(json.dumps(frame.to_dict("list"))),
    "index.csv": lambda frame, path: frame.to_csv(path),
    "pandas.csv": lambda frame, path: frame.to_csv(path, index=False),
    "excel.csv": lambda frame, path: frame.to_csv(path, index=False, encoding="utf-8-sig", sep=";"),
    "pandas.tsv": lambda frame, path: frame.to_csv(path, sep="\t", encoding="utf-16"),
    "columns.json": lambda frame, path: frame.to_json(path),
    "records.json": lambda frame, path: frame.to_json(path, orient="records"),
    "pandas.json": lambda frame, path: frame.to_json(path, orient="records", lines=True),
}
USUAL = [("text", "label"), ("Source", "Target"), ("question", "answer"), ("INPUT", "OUTPUT")]
OTHER = [("english", "french"), ("q", "a"), ("0", "1"), ("name", "label")]
PIECES = [*"ab ,;\t\n\"'|\\#{[é猫😺", ", ", "text", "label", "NaN", "1.0", "id"]


def random_table(chance):
    """Its frame, the names of its two columns, and their rows."""
    pieces = chance.sample(PIECES, chance.randint(1, 8))

    def cell():
        return "".join(chance.sample(["x", *chance.choices(pieces, k=3)], 4))

    rows = [[cell(), cell()] for _ in range(chance.randint(2, 30))]
    names = chance.choice(USUAL * 3 + OTHER)
    columns = {name: [row[i] for row in rows] for i, name in enumerate(names)}
    others = {"id": range(len(rows)), "notes": [cell() for _ in rows]}
    others["score"] = [chance.choice([0.5, float("nan")]) for _ in rows]
    columns |= {name: others[name] for name in chance.sample(list(others), chance.randint(0, 3))}
    order = chance.sample(list(columns), len(columns)) if names in USUAL else list(columns)
    return pd.DataFrame(columns)[order], names, rows


def test_random_tables_are_read_exactly_or_refused_by_name(tmp_path):
    chance, written = random.Random(0), {}
    for number in range(100):
        frame, names, rows = random_table(chance)
        for name, write in WRITERS.items():
            write(frame, path := tmp_path / f"{number}-{name}")
            written[path] = names, rows
    for (path, (names, rows)), found in zip(written.items(), rows_in(*written), strict=True):
        is_refused = isinstance(found, str) and any(flag in found for flag in FLAGS)
        assert found == rows or (is_refused and names not in USUAL), path.read_bytes()


@pytest.mark.parametrize(
    ("start_of_file", "name"), [(b"PAR1\x15\0", "Parquet"), (b"PK\3\4\0", "xlsx")]
)
def test_a_format_that_is_not_text_is_named(start_of_file, name, tmp_path):
    (tmp_path / "t").write_bytes(start_of_file)
    (message,) = rows_in(tmp_path / "t")
    assert name in message and "pandas.read_" in message


def test_the_line_that_converts_a_file_works(tmp_path):
    path = tmp_path / "it's $(mine).csv.gz"
    path.write_bytes(gzip.compress(b"text,label\na,b\n"))
    (message,) = rows_in(path)
    subprocess.run(message.splitlines()[-1], shell=True, check=True)
    assert "gzip" in message and rows_in(path.with_suffix("")) == [[["a", "b"]]]


def test_an_encoding_that_is_named_is_read(tmp_path):
    case = CASES["a Windows code page"]
    (tmp_path / "t.csv").write_bytes(case["text"].encode("cp1252"))
    flags = ["--encoding", "cp1252", "--steps", 1, "--set", "held_out=0.5"]
    headwise(*start("labels", tmp_path / "t.csv", tmp_path / "run", *flags))
    assert set(held_out(tmp_path / "run")) < set(map(tuple, case["right"]))

"""The `pairs` and `labels` recipes, and the tables that they read."""

import csv
import io
import json
import random
import shutil
import signal
import subprocess

import pytest
from conftest import PROGRAM, ROOT, headwise, metrics, refusal
from test_train_command import without_times

TINY = ["--device", "cpu", "--set", "layers=1", "width=16", "heads=2", "mlp_width=16", "warmup=0"]
ROWS = [(f'März {n}, "{n % 7}"; x', f"é{n:03}") for n in range(40)]


def as_csv(rows, **options):
    csv.writer(text := io.StringIO(), **options).writerows(rows)
    return text.getvalue()


def start(recipe, data, out, *flags):
    return ["train", recipe, "--data", data, "--out", out, *TINY, *flags]


def held_out(directory):
    lines = (directory / "held_out.jsonl").read_text().splitlines()
    return [tuple(json.loads(line).values()) for line in lines]


def evaluate(*arguments):
    return json.loads(headwise("eval", *arguments, "--json"))


def test_dates_are_learned_and_the_cross_attention_finds_the_year(dates_model):
    assert metrics(dates_model)[-1]["val_accuracy"] >= 0.99
    assert headwise("generate", dates_model, "--prompt", "March 3, 2021") == "2021-03-03\n"
    assert headwise("generate", dates_model, "--prompt", "May 3, 2021", "--stop", "-") == "2021\n"
    report = json.loads(headwise("inspect", dates_model, "--prompt", "March 3, 1987", "--json"))
    cross = report["cross"]
    assert "".join(cross["tokens"]) == "1987-03-03◁" and report["encoder"]["tokens"][1] == "M"
    assert report["decoder"]["heads"][0]["weights"][0][0] == 1
    last_digit = cross["key_tokens"].index("7")
    assert max(head["weights"][3][last_digit] for head in cross["heads"]) > 0.5
    assert "The cross attention" in headwise("inspect", dates_model)


def test_padding_changes_no_score_and_decoding_agrees_with_it(tmp_path):
    chance = random.Random(0)
    words = {"".join(chance.choices("abc", k=chance.randint(1, 7))) for _ in range(3000)}
    (tmp_path / "t.csv").write_text(as_csv((word, word[::-1]) for word in sorted(words)))
    model = tmp_path / "run"
    headwise(*start("pairs", tmp_path / "t.csv", model, "--steps", 60, "--attention", "per-head"))
    whole, last = evaluate(model, "--data", model / "held_out.jsonl"), metrics(model)[-1]
    assert whole["loss"] == pytest.approx(last["val_loss"], rel=1e-5)
    assert whole["accuracy"] == last["val_accuracy"]

    rows = sorted(held_out(model), key=lambda row: len(row[0]))
    rows, alone = rows[:4] + rows[-2:], []
    for row in rows:
        (tmp_path / "one.csv").write_text(as_csv([row]))
        alone.append(evaluate(model, "--data", tmp_path / "one.csv"))
        is_right = headwise("generate", model, "--prompt", row[0]) == row[1] + "\n"
        assert alone[-1]["accuracy"] == is_right
    (tmp_path / "all.csv").write_text(as_csv(rows))
    targets = [len(answer) + 1 for _, answer in rows]
    expected = sum(each["loss"] * n for each, n in zip(alone, targets, strict=True)) / sum(targets)
    assert evaluate(model, "--data", tmp_path / "all.csv")["loss"] == pytest.approx(
        expected, rel=1e-5
    )


def test_labels_are_learned_and_unseen_words_are_counted(tmp_path):
    chance, filler = random.Random(0), ["the", "a", "film", "was", "quite", "rather", "plot", "and"]
    moods = {"good": "up", "bad": "down", "odd": "flat"}
    lines = []
    for word in list(moods) * 150:
        text = " ".join(chance.sample([*chance.choices(filler, k=5), word], 6)) + "!"
        lines.append(json.dumps({"id": len(lines), "mood": moods[word], "review": text}))
    (tmp_path / "t.jsonl").write_text("\n".join(lines))
    model, flags = tmp_path / "run", ["--columns", "Review,mood", "--steps", 80]
    assert "12 words to 3 labels" in headwise(*start("labels", tmp_path / "t.jsonl", model, *flags))
    label, probability = headwise("generate", model, "--prompt", "a very bad film").split()
    assert label == "down" and 0.5 < float(probability) <= 1
    assert evaluate(model, "--data", tmp_path / "t.jsonl")["accuracy"] > 0.99

    (tmp_path / "new.csv").write_text("a very bad film,down\nthe very good plot,sideways\n")
    found = evaluate(model, "--data", tmp_path / "new.csv")
    assert found["unseen"] == {"very": 2, "sideways": 1} and found["accuracy"] == 0.5
    assert "one label" in refusal("generate", model, "--prompt", "a", "--temperature", 1)
    assert list(json.loads(headwise("inspect", model, "--json"))) == ["loss", "encoder"]
    swapped = start("labels", tmp_path / "t.jsonl", tmp_path / "never", "--columns", "2,3")
    assert "--columns TEXT,LABEL" in refusal(*swapped)


@pytest.mark.parametrize("other", ["Up", "up.", "upper"])
def test_labels_that_are_spelled_almost_alike_are_pointed_out(other, tmp_path):
    labels = ["up", "down", other, *["up", "down"] * 10]
    (tmp_path / "t").write_text(as_csv(enumerate(labels)))
    output = headwise(*start("labels", tmp_path / "t", tmp_path / "run", "--steps", 1))
    assert (f'"up" on line 1 and "{other}" on line 3' in output) == (other != "upper")


HEADED = [("date", "code"), *ROWS]
FORMS = {
    "semicolons": (as_csv(HEADED, delimiter=";"), []),
    "tabs": (as_csv(HEADED, delimiter="\t"), []),
    "tabs, with no quoting": ("".join(f"{a}\t{b}\n" for a, b in HEADED), []),
    "all quoted, after a mark": ("\ufeff" + as_csv(HEADED, quoting=csv.QUOTE_ALL), []),
    "no headings": (as_csv(ROWS), []),
    "titles and gaps": (as_csv([("My table", ""), (), *HEADED[:9], ("", ""), (), *HEADED[9:]]), []),
    "a title with a comma": ("Dates, 2021\n" + as_csv([("Input", "Output"), *ROWS]), []),
    "Excel's hint": ("sep=;\n" + as_csv(HEADED, delimiter=";"), []),
    "row numbers": (as_csv((n or "", *row) for n, row in enumerate(HEADED)), []),
    "by heading": (as_csv((b, "x", a) for a, b in HEADED), ["--columns", "DATE,code"]),
    "by number": (as_csv((b, "x", a) for a, b in ROWS), ["--columns", "3,1"]),
    "objects": ("\n\n".join(json.dumps({"z": a, "a": b}) for a, b in ROWS), []),
    "lists": ("\n".join(map(json.dumps, ROWS)), []),
}


@pytest.mark.parametrize("form", FORMS)
def test_a_table_reads_the_same_however_it_was_saved(form, tmp_path):
    text, flags = FORMS[form]
    (tmp_path / "t").write_text(text, newline="")
    flags = [*flags, "--set", "held_out=0.97", "--steps", 1]  # which shows all rows but one
    output = headwise(*start("pairs", tmp_path / "t", tmp_path / "run", *flags))
    assert "Read 40 rows" in output and f"The first: {ROWS[0][0]} -> {ROWS[0][1]}" in output
    assert len(set(held_out(tmp_path / "run")) & set(ROWS)) == 39


@pytest.mark.parametrize(
    ("text", "flags", "words"),
    [
        ("a,b\n\nc,d\ne\nf,g\n", [], 'line 4: the column "2" is empty'),
        ('a,b\n"c\nd",e\nf,g,h\n', [], "line 4: it has 3 cells"),
        ('a,b\nc,"d\ne,f\ng,h\n', [], "line 2: a quote is not closed"),
        ("a,b\nc,d\n" + "e" * 5000 + ",f\n", [], "line 3: a cell has 5000 tokens"),
        ("a,b\nc,d\ncaca,b\nac,b\n", ["--set", "context=4"], "line 3: a cell has 4 tokens"),
        ('{"a": "b", "c": "d"}\n{"a": "b",\n', [], "line 2"),
        ("x,y\na;b,c\nd;e,f\n", [], "--separator"),
        ("a,b\nc,d\n", ["--columns", "a,z"], "no headings"),
        ("a,b\nc,d\n", ["--columns", "1,3"], "no column 3"),
        ("a\nb\n", [], "two columns"),
        ("a,b\na,c\n", [], "too few"),
    ],
)
def test_a_bad_row_is_named(text, flags, words, tmp_path):
    (tmp_path / "t").write_text(text)
    assert words in refusal(*start("pairs", tmp_path / "t", tmp_path / "run", *flags))
    assert not (tmp_path / "run").exists()


def test_no_held_out_input_is_trained_on(tmp_path):
    rows = [(f"w{n % 50}{' ' * (1 + n % 3)}x", f"a b{n % 4}") for n in range(200)]
    (tmp_path / "t.csv").write_text(as_csv(rows))
    words = ["--set", "input_tokens=words", "answer_tokens=words", "--steps", 1]
    output = headwise(*start("pairs", tmp_path / "t.csv", tmp_path / "run", *words))
    inputs = {text.split()[0] for text, _ in held_out(tmp_path / "run")}
    assert len(inputs) == 5 and "from 46 words to 5 words; 20 rows are held out" in output


def test_a_stopped_run_resumes_bit_for_bit(tmp_path):
    (tmp_path / "t.csv").write_text(as_csv(ROWS))
    flags = ["--steps", 150, "--resume", "--set", "dropout=0.1", "eval_every=20"]
    whole, stopped = (start("pairs", tmp_path / "t.csv", tmp_path / n, *flags) for n in "ab")
    with subprocess.Popen(
        [PROGRAM, *map(str, stopped)], stdout=subprocess.PIPE, text=True
    ) as process:
        next(line for line in process.stdout if line.startswith("step 20/"))
        process.send_signal(signal.SIGINT)
        process.stdout.read()
    assert "Resuming after" in headwise(*stopped) and headwise(*whole)
    assert without_times(tmp_path / "a") == without_times(tmp_path / "b")
    for name in ("model.safetensors", "best/model.safetensors"):
        assert (tmp_path / "a" / name).read_bytes() == (tmp_path / "b" / name).read_bytes()
    (tmp_path / "t.csv").write_text(as_csv(ROWS[::-1]))
    assert "the table was" in refusal(*stopped)


def test_the_first_stored_model_of_pairs_still_answers_and_resumes(tmp_path):
    """tests/train/version-2 was written by format version 2. Never regenerate it."""
    model = shutil.copytree(ROOT / "tests/train/version-2", tmp_path / "run")
    assert headwise("generate", model, "--prompt", "cab") == "b a c\n"
    flags = ["--data", model / "table.csv", "--out", model, "--resume", "--device", "cpu"]
    headwise("train", model / "recipe.json", *flags, "--steps", 62)
    assert [line["loss"] for line in metrics(model)[60:]] == pytest.approx(
        [0.19511, 0.16575], abs=2e-5
    )

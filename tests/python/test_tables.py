"""The `pairs` and `labels` recipes, and the tables that they read."""

import csv
import io
import json
import random
import signal
import subprocess

import pytest
from conftest import PROGRAM, ROOT, headwise, losses, metrics, refusal
from test_train_command import without_times

TINY = ["--device", "cpu", "--set", "layers=1", "width=16", "heads=2", "mlp_width=16", "warmup=0"]
ROWS = [(f'März {n}, "{n % 7}"; x', f"é{n:03}") for n in range(40)]


def as_csv(rows, **options):
    csv.writer(text := io.StringIO(), **options).writerows(rows)
    return text.getvalue()


def headed(rows):
    return as_csv([("input", "answer"), *rows])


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
    (tmp_path / "t.csv").write_text(headed((word, word[::-1]) for word in sorted(words)))
    model = tmp_path / "run"
    headwise(*start("pairs", tmp_path / "t.csv", model, "--steps", 60, "--attention", "per-head"))
    whole, last = evaluate(model, "--data", model / "held_out.jsonl"), metrics(model)[-1]
    assert whole["loss"] == pytest.approx(last["val_loss"], rel=1e-5)
    assert whole["accuracy"] == last["val_accuracy"]

    rows = sorted(held_out(model), key=lambda row: len(row[0]))
    rows, alone = rows[:4] + rows[-2:], []
    for row in rows:
        (tmp_path / "one.csv").write_text(headed([row]))
        alone.append(evaluate(model, "--data", tmp_path / "one.csv"))
        is_right = headwise("generate", model, "--prompt", row[0]) == row[1] + "\n"
        assert alone[-1]["accuracy"] == is_right
    (tmp_path / "all.csv").write_text(headed(rows))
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

    (tmp_path / "new.csv").write_text(
        "Mood,review\nDown,a very bad film\nsideways,the very good plot\n"
    )
    found = evaluate(model, "--data", tmp_path / "new.csv")
    assert found["unseen"] == {"very": 2, "sideways": 1} and found["accuracy"] == 0.5
    assert 'never saw any of this input: "nice", "very"' in refusal(
        "generate", model, "--prompt", "very nice"
    )
    assert "one label" in refusal("generate", model, "--prompt", "a", "--temperature", 1)
    assert list(json.loads(headwise("inspect", model, "--json"))) == ["loss", "encoder"]
    swapped = start("labels", tmp_path / "t.jsonl", tmp_path / "never", "--columns", "2,3")
    assert "--columns TEXT,LABEL" in refusal(*swapped)


@pytest.mark.parametrize(
    ("first", "other"), [("up", "Up"), ("up", "up. "), ("up", "\uff55p"), ("1", "1.0")]
)
def test_labels_that_are_spelled_almost_alike_need_a_flag(first, other, tmp_path):
    (tmp_path / "t").write_text(headed(enumerate([first, "down", other, "downs"] * 5)))
    message = refusal(*start("labels", tmp_path / "t", tmp_path / "run"))
    assert f'line 4: the label "{other}" could be "{first}" of line 2' in message
    for word, count in (("merge", 3), ("keep", 4)) if other == "Up" else ():
        flags = ["--steps", 1, "--alike-labels", word]
        output = headwise(*start("labels", tmp_path / "t", tmp_path / word, *flags))
        assert f"to {count} labels" in output


def test_eval_takes_the_columns_of_training_and_gives_the_held_out_figure(tmp_path):
    rows = [("input", "answer", "date", "code"), *(("1", "2", *row) for row in ROWS)]
    (tmp_path / "t.csv").write_text(as_csv(rows))
    (tmp_path / "only.csv").write_text(as_csv(row[2:] for row in rows[:-1]))
    (tmp_path / "other.csv").write_text(as_csv(row[:2] for row in rows))
    model, flags = tmp_path / "run", ["--columns", "date,code", "--steps", 2]
    headwise(*start("pairs", tmp_path / "t.csv", model, *flags))
    output = headwise("eval", model / "best", "--data", tmp_path / "t.csv")
    assert 'column "date" to column "code"' in output
    assert f"held out, its loss is {metrics(model)[-1]['val_loss']:.4f}" in output
    assert "held_out_loss" not in evaluate(model, "--data", tmp_path / "only.csv")
    assert '"date"' in refusal("eval", model, "--data", tmp_path / "other.csv")


@pytest.mark.parametrize(("mode", "expected"), [(0o644, 0o644), (0o640, 0o600), (0o600, 0o600)])
def test_rows_are_no_less_private_than_their_file(mode, expected, tmp_path):
    (tmp_path / "t.csv").write_text(headed(ROWS))
    (tmp_path / "t.csv").chmod(mode)
    headwise(*start("pairs", tmp_path / "t.csv", tmp_path / "run", "--steps", 1), umask=0o022)
    assert (tmp_path / "run/held_out.jsonl").stat().st_mode & 0o777 == expected
    kept = {path.name for path in (tmp_path / "run/best").iterdir()}
    assert kept == {"best.json", "model.json", "model.safetensors"}


def test_accumulated_rows_of_unequal_length_train_as_one_batch(tmp_path):
    (tmp_path / "t.csv").write_text(headed((n, "ab" * (1 + n % 3 * 9)) for n in range(60)))
    for name, sizes in (("one", ["batch=12"]), ("four", ["batch=3", "accumulation=4"])):
        headwise(
            *start("pairs", tmp_path / "t.csv", tmp_path / name, "--steps", 8, "--set", *sizes)
        )
    assert losses(tmp_path / "four") == pytest.approx(losses(tmp_path / "one"), abs=1e-4)


HEADED = [("Source", "TARGET"), *ROWS]
FORMS = {
    "semicolons": (as_csv(HEADED, delimiter=";"), []),
    "tabs": (as_csv(HEADED, delimiter="\t"), []),
    "tabs, with no quoting": ("".join(f"{a}\t{b}\n" for a, b in HEADED), []),
    "all quoted, after a mark": ("\ufeff" + as_csv(HEADED, quoting=csv.QUOTE_ALL), []),
    "no headings": (as_csv(ROWS), ["--no-headings"]),
    "other headings": (as_csv([("date", "code"), *ROWS]), ["--headings"]),
    "a title as wide": ("made,today\n" + as_csv(HEADED), ["--skip", 1]),
    "padded": (as_csv(HEADED, delimiter="|").replace("|", " , "), []),
    "titles and gaps": (as_csv([("My table", ""), (), *HEADED[:9], ("", ""), (), *HEADED[9:]]), []),
    "a title with a comma": ("Dates, 2021\n" + as_csv([("Input", "Output"), *ROWS]), []),
    "Excel's hint": ("sep=;\n" + as_csv(HEADED, delimiter=";"), []),
    "row numbers": (as_csv((n or "", *row) for n, row in enumerate(HEADED)), []),
    "by heading": (as_csv((b, "x", a) for a, b in HEADED), ["--columns", "source,target"]),
    "by number": (as_csv((b, "x", a) for a, b in ROWS), ["--columns", "3,1", "--no-headings"]),
    "objects": ("\n\n".join(json.dumps({"z": a, "a": b}) for a, b in ROWS), []),
    "lists": ("\n".join(map(json.dumps, HEADED)), []),
}


@pytest.mark.parametrize("form", FORMS)
def test_a_table_reads_the_same_however_it_was_saved(form, tmp_path):
    text, flags = FORMS[form]
    flags = [*flags, "--set", "held_out=0.97", "--steps", 1]  # which shows all rows but one
    output = headwise(*start("pairs", "-", tmp_path / "run", *flags), input=text)
    assert "Read 40 rows" in output and f"The first: {ROWS[0][0]} -> {ROWS[0][1]}" in output
    assert len(set(held_out(tmp_path / "run")) & set(ROWS)) == 39


@pytest.mark.parametrize(
    ("text", "flags", "words"),
    [
        ("text,label\n\nc,d\ne\nf,g\n", [], 'line 4: the column "label" is empty'),
        ('text,label\n"c\nd",e\nf,g,h\n', [], "line 4: it has 3 cells"),
        ('text,label\nc,"d\ne,f\ng,h\n', [], "line 2: a quote is not closed"),
        ("text,label\nc,d\n" + "e" * 5000 + ",f\n", [], "line 3: a cell has 5000 tokens"),
        ("text,label\nc,d\ncaca,b\nac,b\n", ["--set", "context=4"], "line 3: a cell has 4 tokens"),
        ("text,label\nc,d\ntext,label\n", [], "line 3: it repeats the headings"),
        ('{"a": "b", "c": "d"}\n{"a": "b",\n', [], "line 2"),
        ('{"text": "b", "label": "d"}\n{"Text": "b", "Label": "d"}\n', [], "line 2"),
        ('[{"text": "b", "label": "d"}, {"text": NaN, "label": "d"}]', [], "row 2"),
        ('{"de": "b", "en": "d"}\n{"de": "c", "en": "e"}\n', [], "--columns"),
        ("a;b,c\nd;e,f\n", [], 'as ["d;e","f"], or by semicolons, as ["d","e,f"]'),
        ("a,b\nc,d\nquestion,answer\ne,f\n", [], "--no-headings"),
        ("0,a,b\n1,c,d\n", ["--no-headings"], "--columns"),
        ("a,b\nc,d\n", ["--columns", "a,z"], 'column "z"'),
        ("a,b\nc,d\n", ["--columns", "1,3", "--headings"], 'column "3"'),
        ("a\nb\n", [], "two columns"),
        ("a,b\na,c\n", ["--no-headings"], "too few"),
    ],
)
def test_a_bad_row_is_named(text, flags, words, tmp_path):
    (tmp_path / "t").write_text(text)
    assert words in refusal(*start("pairs", tmp_path / "t", tmp_path / "run", *flags))
    assert not (tmp_path / "run").exists()


def test_no_held_out_input_is_trained_on(tmp_path):
    rows = [(f"w{n % 50}{' ' * (1 + n % 3)}x", f"a b{n % 4}") for n in range(200)]
    (tmp_path / "t.csv").write_text(headed(rows))
    words = ["--set", "input_tokens=words", "answer_tokens=words", "--steps", 1]
    output = headwise(*start("pairs", tmp_path / "t.csv", tmp_path / "run", *words))
    inputs = {text.split()[0] for text, _ in held_out(tmp_path / "run")}
    assert len(inputs) == 5 and "from 46 words to 5 words; 20 rows are held out" in output


def test_a_stopped_run_resumes_bit_for_bit(tmp_path):
    (tmp_path / "t.csv").write_text(headed(ROWS))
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
    (tmp_path / "b/held_out.jsonl").write_text('{"input": "mine", "answer": "too"}\n')
    assert "held_out.jsonl was edited" in refusal(*stopped)
    (tmp_path / "t.csv").write_text(headed(ROWS[::-1]))
    assert "the table was" in refusal(*stopped)


def test_a_model_of_pairs_goes_on_with_new_characters(dates_model, tmp_path):
    rows = [(f"März {day}, 20{day + 10}", f"20{day + 10}/03/{day:02}") for day in range(1, 31)]
    (tmp_path / "t.csv").write_text(headed(rows))
    flags = ["train", "--init", dates_model, "--out", tmp_path / "run", "--steps", 25]
    assert 'new tokens for "/", "z", "ä"' in headwise(*flags, "--data", tmp_path / "t.csv")
    assert headwise("generate", tmp_path / "run", "--prompt", "März 7, 2017") == "2017/03/07\n"
    assert "Resuming" in headwise(*flags, "--data", tmp_path / "t.csv", "--resume")
    assert 'is for "pairs"' in refusal(*flags, "--data", tmp_path / "t.csv", "labels")


def test_a_model_of_labels_keeps_what_it_knew_and_gains_a_label(tmp_path):
    base = ROOT / "tests/train/version-2-labels"
    (tmp_path / "t.csv").write_text((base / "table.csv").read_text() + "dull,none\nslow,none\n" * 3)
    flags = ["train", "--init", base / "run", "--data", tmp_path / "t.csv", "--out"]
    output = headwise(*flags, tmp_path / "still", "--steps", 1, "--set", "learning_rate=0")
    assert "words to 4 labels" in output
    assert headwise("generate", tmp_path / "still", "--prompt", "a bad film").startswith("down\t")
    assert "those of the base" in refusal(
        *flags, tmp_path / "x", "--set", "input_tokens=characters"
    )

"""`headwise attend` gives the worked examples from every form of file."""

import json
import math
import re
import subprocess

import numpy as np
import pytest
from conftest import PROGRAM, ROOT, headwise, refusal
from safetensors.numpy import load_file, save_file

EXAMPLES = json.loads((ROOT / "tests/nn/worked_examples.json").read_text())
SINGLE_HEAD = {name: example for name, example in EXAMPLES.items() if "q" in example}


def lines(matrix, delimiter):
    return [delimiter.join(map(str, row)) for row in matrix]


def spreadsheet(matrix):
    header = ";".join(["token", *(f"d{i}" for i in range(len(matrix[0])))])
    rows = [f"t{i};{line.replace('.', ',')}" for i, line in enumerate(lines(matrix, ";"))]
    return "\r\n".join(["My matrix", "", header, *rows, ""])


FORMS = {
    "csv": lambda path, m: path.write_text("\n".join(lines(m, ","))),
    "txt": lambda path, m: np.savetxt(path, m, header="a comment"),
    "tsv": lambda path, m: path.write_text("\r\n".join(lines(m, "\t")), encoding="utf-16"),
    "european.csv": lambda path, m: path.write_text(spreadsheet(m), encoding="utf-8-sig"),
    "json": lambda path, m: path.write_text(json.dumps(m)),
    "npy": lambda path, m: np.save(path, np.array(m)),
    "fortran.npy": lambda path, m: np.save(path, np.asfortranarray(m, dtype=">i2")),
    "safetensors": lambda path, m: save_file({"x": np.array(m, dtype=np.float16)}, path),
}


@pytest.mark.parametrize("form", ["inline", *FORMS])
def test_the_worked_examples_come_out(form, tmp_path):
    assert len(SINGLE_HEAD) == 6
    for example in SINGLE_HEAD.values():
        arguments = ["--scale", 1] if example["scale"] == 1 else []
        for name in "qkv":
            given = ";".join(lines(example[name], ","))
            if form != "inline":
                given = tmp_path / f"{name}.{form}"
                FORMS[form](given, example[name])
            arguments += [f"--{name}", given]
        result = json.loads(headwise("attend", *arguments, "--json"))
        for step in ("weights", "output"):
            np.testing.assert_allclose(result[step], example[step], rtol=0, atol=1e-14)


@pytest.mark.parametrize(
    ("change", "name", "weights_line"),
    [
        ("q:0=0,1", "three_positions_query_changed", "row  (before -> after)"),
        ("v:0=2,0", "three_positions_value_changed", "row  (unchanged)"),
    ],
)
def test_vary_shows_before_and_after(change, name, weights_line, tmp_path):
    out = tmp_path / "steps.safetensors"
    assert weights_line in headwise("attend", "--q", "1,0;0,1;1,1", "--vary", change, "--out", out)
    steps = load_file(out)
    np.testing.assert_allclose(steps["output"], EXAMPLES["three_positions"]["output"])
    np.testing.assert_allclose(steps["after.output"], EXAMPLES[name]["output"])


@pytest.mark.parametrize(
    ("flags", "expected"),
    [
        (["--causal", "--key-mask", "0,1,1"], [0, 2, 2.5]),
        (["--causal", "--query-offset", "-1", "--backend", "flash"], [0, 1, 1.5]),
        (["--window", 2], [1.5, 2, 2.5]),
        (["--segments", "0;0;1"], [1.5, 1.5, 3]),
        (["--segments", "0;0;1", "--query-segments", "1,0,2"], [3, 1.5, 0]),
        (["--key-ranges", "0,1,2,9; 1,3,0,0; 2,1,0,0", "--backend", "flash"], [2, 2.5, 0]),
        (["--relative-bias", f"-inf,0,{math.log(2)}"], [11 / 5, 8 / 3, 3]),
        (["--mask", "1,0,1"], [2, 2, 2]),
        (["--bias", f"0,-inf,{math.log(3)}"], [2.5, 2.5, 2.5]),
        (["--alibi", math.log(2)], [11 / 7, 2, 17 / 7]),
        (["--sinks", 0, "--softcap", 5], [1.5, 1.5, 1.5]),
    ],
)
def test_the_options_are_flags(flags, expected):
    result = json.loads(headwise("attend", "--q", "0;0;0", "--v", "1;2;3", *flags, "--json"))
    assert [row[0] for row in result["output"]] == pytest.approx(expected)


@pytest.mark.parametrize(
    ("flags", "words"),
    [
        (["--k", "1,2,3"], "same width"),
        (["--mask", "0.5"], "--bias"),
        (["--vary", "q:3=1,1"], "rows 0 to 0"),
        (["--vary", "x"], "q:0=0,1"),
    ],
)
def test_a_mistake_is_named(flags, words):
    assert words in refusal("attend", "--q", "1,2", *flags)


@pytest.mark.parametrize("side_by_side", [False, True])
def test_the_multi_head_example_comes_out(side_by_side):
    example, flags = EXAMPLES["multi_head"], ["--heads", 2] if side_by_side else []
    for name in ("x", "w_q", "w_k", "w_v", "w_o"):
        matrix = np.array(example[name])
        matrix = np.hstack(matrix) if side_by_side and matrix.ndim == 3 else matrix
        flags += ["--" + name.replace("_", ""), json.dumps(matrix.tolist())]
    steps = json.loads(headwise("attend", *flags, "--json"))
    np.testing.assert_allclose(steps["output"], example["output"], atol=1e-12)
    assert np.array_equal(np.hstack(steps["heads"]), steps["concatenated"])
    hidden = json.loads(headwise("attend", *flags, "--key-mask", "1,0,1", "--causal", "--json"))
    assert [head[1] for head in hidden["weights"]] == [[1, 0, 0]] * 2
    assert "(before -> after)" in headwise("attend", *flags, "--vary", "x:0=0,0,0,1")
    assert "--wo must have 4 rows" in refusal("attend", *flags[:-1], "1,0")
    assert "--wq must be" in refusal("attend", *flags[2 * side_by_side :], "--heads", 3)


def test_a_tables_row_labels_are_kept(tmp_path):
    (tmp_path / "q.csv").write_text("token,a,b\nthe,1,0\ncat,0,1\n")
    weights = headwise("attend", "--q", tmp_path / "q.csv", "--decimals", 2).split("\n\n")[-2]
    assert [line.split() for line in weights.splitlines()[1:]] == [
        ["the", "cat"],
        ["the", "0.67", "0.33"],
        ["cat", "0.33", "0.67"],
    ]


@pytest.mark.parametrize(("shape", "scale"), [((3, 2), 1e-6), ((40,), 1), ((2, 3, 4, 30), 1)])
def test_what_numpy_and_pytorch_print_is_read(shape, scale, tmp_path):
    torch = pytest.importorskip("torch")
    values = np.random.default_rng(0).integers(-99, 99, shape) / 4 * scale
    tensor = torch.tensor(values, requires_grad=True)
    for text in (values, repr(np.float32(values)), tensor, tensor * 1, torch.nn.Parameter(tensor)):
        (tmp_path / "q.txt").write_text(f"{text}\n")
        read = json.loads(headwise("attend", "--q", tmp_path / "q.txt", "--k", text, "--json"))
        np.testing.assert_allclose([read["q"], read["k"]], [np.atleast_2d(values)] * 2, rtol=1e-6)


def test_what_is_left_out_is_named_and_flags_settle_the_rest(tmp_path):
    (tmp_path / "q.csv").write_text("Run 7\nid,x\n7,1\n9,2\n")
    command = ["attend", "--q", tmp_path / "q.csv", "--json"]
    assert "--labels" in refusal(*command)
    result = subprocess.run([PROGRAM, *command, "--labels", "1"], capture_output=True, text=True)
    assert json.loads(result.stdout)["q"] == [[1], [2]]
    assert re.findall(r"left out (\w+ \d)", result.stderr) == ["line 1", "line 2", "column 1"]
    assert "--skip is for a table" in refusal("attend", "--q", "1,2", "--skip", 1)


def test_json_can_be_read_back_with_its_infinities(tmp_path):
    saved = tmp_path / "steps.json"
    saved.write_text(headwise("attend", "--q", "1,0;0,1;1,1", "--causal", "--json"))
    flags = ["--q", "0,0;0,0;0,0", "--k", saved, "--v", saved, "--bias", f"{saved}:final_scores"]
    again = json.loads(headwise("attend", *flags, "--json"))
    np.testing.assert_allclose(again["output"], json.loads(saved.read_text())["output"])


@pytest.mark.parametrize("cell", ["1,", "1\n", "1 "])
def test_an_oversized_table_is_refused(cell, tmp_path):
    (tmp_path / "q.csv").write_text(cell * 20_000_000)
    assert "save it as .npy" in refusal("attend", "--q", tmp_path / "q.csv")

"""`plot`, read back from its pixels."""

import json
from xml.etree import ElementTree

import pytest
from conftest import headwise, refusal, said


def write_run(folder, values):
    folder.mkdir(parents=True)
    lines = (
        {"step": step, "loss": 1, "seconds": step / 2, "val_loss": 1, "val_f1": value}
        for step, value in enumerate(values, 1)
    )
    (folder / "metrics.jsonl").write_text("".join(json.dumps(line) + "\n" for line in lines))
    return folder


def heights(chart, element):
    """Of each such element's points, as values on a linear axis."""
    labels = [x for x in chart.findall("{*}text") if x.get("x") == "72"]
    (y0, low), (y1, high) = ((float(x.get("y")) - 4, float(x.text)) for x in labels[:2])
    pixels = [
        [float(point.split(",")[1]) for point in each.get("points").split()]
        for each in chart.findall("{*}" + element)
    ]
    return [[round(low + (y - y0) * (high - low) / (y1 - y0), 2) for y in ys] for ys in pixels]


def test_a_sweep_has_the_mean_and_range_of_its_whole_seeds(tmp_path):
    for name, values in {"1": [0, 4], "2": [2, 8], "3": [100]}.items():
        write_run(tmp_path / f"sweep/heads=16/seed={name}", values)
    write_run(tmp_path / "sweep/heads=2/seed=1", [3, 3])
    write_run(tmp_path / "<b>\x1b", [5, None, 7])
    flags = ["--y", "val_f1", "--out", "c.svg"]
    _, warnings = said("plot", "sweep", "<b>\x1b", *flags, cwd=tmp_path)
    assert "seed=3 is left out" in warnings
    chart = ElementTree.parse(tmp_path / "c.svg").getroot()
    assert heights(chart, "polyline") == [[3, 3], [1, 6], [5, 7]]
    assert heights(chart, "polygon") == [[4, 0, 2, 8]]
    assert {"sweep/heads=2", "<b>␛", "step", "val_f1"} <= set(chart.itertext())


def test_eight_curves_differ_without_colour(tmp_path):
    runs = [write_run(tmp_path / str(n), [n, n]) for n in range(8)]
    headwise("plot", *runs, "--y", "val_f1", "--x", "seconds", "--log-y", "--out", tmp_path / "c")
    curves = ElementTree.parse(tmp_path / "c").findall("{*}polyline")
    assert len({curve.get("stroke-dasharray") for curve in curves}) == 8


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        (["run", "--y", "f1"], "no f1, only loss, seconds, step, val_f1, val_loss"),
        (["absent"], "neither a sweep, nor a run"),
        (["run", "--lengths", "8,0"], "whole number"),
        (["run", "--lengths", "8", "--y", "loss"], "val_loss or val_accuracy"),
        (["run", "--threads", 1], "--lengths"),
    ],
)
def test_refusals(arguments, words, tmp_path):
    write_run(tmp_path / "run", [1])
    assert words in refusal("plot", *arguments, "--out", "c.svg", cwd=tmp_path)
    assert not (tmp_path / "c.svg").exists()


def test_lengths_are_scored_as_eval_scores_them(story_model, tmp_path):
    headwise("plot", story_model, "--lengths", "256,16", "--out", tmp_path / "c.svg")
    scores = [headwise("eval", story_model, "--length", n, "--json") for n in (16, 256)]
    [found] = heights(ElementTree.parse(tmp_path / "c.svg").getroot(), "polyline")
    assert found == pytest.approx([json.loads(each)["loss"] for each in scores], abs=0.006)

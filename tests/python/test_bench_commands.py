"""`headwise bench` and `compare`: what they report and refuse, never how fast."""

import json
from xml.etree import ElementTree

import pytest
from conftest import headwise, refusal

SMALL = ["--batch", 2, "--length", 20, "--width", 24, "--seconds", 0]


def test_bench_reports_a_shape_given_by_flags(tmp_path):
    shape = ["--batch", 2, "--heads", 4, "--kv-heads", 2, "--length", 70, "--head-width", 24]
    options = ["--causal", "--window", 30, "--segments", 2, "--padded", "--bias", "--dropout", 0.1]
    output = ["--json", "--svg", tmp_path / "b.svg"]
    report = json.loads(
        headwise("bench", *shape, *options, *output, "--seconds", 0, "--threads", 1)
    )
    (row,) = report["rows"]
    assert report["threads"] == 1 and row["shape"].startswith("2 x 4/2 x 70 x 24")
    assert row["backend"] == row["forward"]["backend"] == row["both"]["backend"]
    assert row["both"]["ratio"] == pytest.approx(row["both"]["peer_ms"] / row["both"]["ms"])
    share = row["both"]["gflops"] / row["both"]["ceiling_gflops"]
    assert row["both"]["share_of_ceiling"] == pytest.approx(share)
    assert 0 < row["error_ratio"] < 2
    assert "custom" in ElementTree.parse(tmp_path / "b.svg").getroot().itertext()


def test_compare_keeps_the_flash_backend_for_a_wide_bfloat16_module():
    flags = ["--batch", 1, "--length", 4, "--width", 768, "--dtype", "bfloat16", "--seconds", 0]
    assert "fused, flash" in headwise("compare", *flags, "--device", "cpu")


def test_compare_takes_whole_layers():
    flags = ["compare", *SMALL, "--heads", 3, "--layer", "--feedforward", 10]
    report = json.loads(headwise(*flags, "--json"))
    contenders = report["shapes"][0]["contenders"]
    assert report["agree"] and report["layer"] == {"feedforward": 10, "dropout": 0.1}
    assert [each["parameters"] for each in contenders] == [4 * 24 * 25 + 250 + 264 + 96] * 3
    assert "torch::nn::TransformerEncoderLayer" in headwise(*flags)
    assert "--layer" in refusal("compare", "--dropout", 0.2)


def test_compare_agrees_and_trains_alike(tmp_path):
    report = json.loads(
        headwise("compare", *SMALL, "--heads", 3, "--train", 20, "--json", "--svg", tmp_path / "c")
    )
    contenders = report["shapes"][0]["contenders"]
    assert report["agree"] and len(contenders) == 6
    for contender in contenders:
        assert contender["parameters"] == 4 * 24 * 25
        assert 0 < contender["gradient_difference"] < 1e-5
        assert contender["losses"] == pytest.approx(contenders[0]["losses"], rel=1e-4)
    assert len(ElementTree.parse(tmp_path / "c").findall("{*}polyline")) == 6


@pytest.mark.parametrize(
    ("sweep", "sizes"), [("heads", [1, 2, 4, 8]), ("length", [1, 2, 5, 10, 20])]
)
def test_compare_sweeps(sweep, sizes):
    report = json.loads(headwise("compare", *SMALL, "--sweep", sweep, "--json"))
    assert [shape[sweep] for shape in report["shapes"]] == sizes


@pytest.mark.parametrize("dtype", ["float64", "bfloat16", "float16"])
def test_compare_takes_every_type(dtype):
    assert "All agree" in headwise("compare", *SMALL, "--dtype", dtype, "--no-causal")


def test_compare_takes_only_those_asked_for(tmp_path):
    flags = ["compare", *SMALL, "--svg", tmp_path / "c.svg", "--only"]
    report = json.loads(headwise(*flags, "per-head,libtorch", "--json", "--train", 2))
    names = [each["name"] for each in report["shapes"][0]["contenders"]]
    assert names == ["per-head, flash", "torch::nn::MultiheadAttention"]
    assert "as fast as per-head" not in headwise(*flags, "libtorch")
    assert "as fast as per-head" in headwise(*flags, "fused,per-head", "--layer")
    assert "On cpu (" in (tmp_path / "c.svg").read_text()
    assert "fused-reference" in refusal(*flags, "fused-reference", "--layer")


def test_compare_fails_on_a_disagreement():
    assert "disagree" in refusal("compare", *SMALL, "--tolerance", 1e-12)


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        (["compare", "--heads", 7], "must divide"),
        (["compare", "--length", 10**6], "GB of memory"),
        (["bench", "--length", -1], "whole number"),
        (["bench", "--row", "toy", "--causal"], "excludes"),
        (["bench", "--dropout", 1], "[0, 1)"),
        (["benchmark"], "not a command"),
    ],
)
def test_a_mistake_is_named(arguments, words):
    assert words in refusal(*arguments)

"""Longer sequences, silenced heads and the scores of heads, against PyTorch."""

import json
from xml.etree import ElementTree

import pytest
from conftest import headwise as program
from conftest import metrics, refusal

torch = pytest.importorskip("torch")
import headwise  # noqa: E402
import transformers  # noqa: E402
from test_pretrained import GPT2, folder_of  # noqa: E402


def report(*arguments):
    return json.loads(program(*arguments, "--json"))


@pytest.mark.parametrize(("form", "positions"), [("fused", "alibi"), ("per-head", "rotary")])
def test_a_longer_window_with_heads_off_has_pytorchs_loss(form, positions, story, tmp_path):
    flags = ["--set", f"positions={positions}", "context=8", "--attention", form, "--steps", 30]
    program("train", "char-fast", "--text", story, "--out", run := tmp_path / "run", *flags)
    (tmp_path / "text").write_text(text := story.read_text()[:101])
    found = report("eval", run, "--text", tmp_path / "text", "--length", 100, "--ablate", "0.1,1.3")

    description = json.loads((run / "model.json").read_text())
    description["recipe"]["model"]["context"] = 100
    (run / "model.json").write_text(json.dumps(description))
    model = headwise.load(run)
    for layer, head in [(0, 1), (1, 3)]:
        attention = model.blocks[layer].attention
        attention.set_weight("value", attention.get_weight("value", head) * 0, head)
        attention.set_bias("value", attention.get_bias("value", head) * 0, head)
    tokens = model.encode(text).flatten()
    loss = torch.nn.functional.cross_entropy(model(tokens[None, :-1])[0], tokens[1:])
    assert found["loss"] == pytest.approx(loss.item(), rel=1e-5)


def test_what_a_model_cannot_be_asked(dates_model, tmp_path):
    program("train", "reverse", "--out", tmp_path, "--steps", 1)
    assert "learned no positions beyond" in refusal("eval", tmp_path, "--length", 11)
    assert "rows have their own lengths" in refusal("eval", dates_model, "--length", 5)
    for heads, words in {"2.0": "no head 2.0", "1": "such as 0.1", "0.-1": "whole number"}.items():
        assert words in refusal("eval", tmp_path, "--ablate", heads)


def test_induction_heads_form_and_matter(tmp_path):
    program("train", "induction", "--out", tmp_path, "--steps", 400, "--set", "eval_every=50")
    lines = metrics(tmp_path)
    assert lines[0]["accuracy"] == 0 and lines[-1]["accuracy"] > 0.8
    heads = report("inspect", tmp_path)["heads"]
    assert max(head["induction"] for head in heads) == pytest.approx(lines[-1]["val_induction"])
    found = [f"{head['layer']}.{head['head']}" for head in heads if head["induction"] > 0.5]
    assert (
        report("eval", tmp_path, "--ablate", ",".join(found))["loss"] > lines[-1]["val_loss"] + 0.5
    )
    assert report("eval", tmp_path, "--length", 12)["loss"] != report("eval", tmp_path)["loss"]


def test_the_scores_of_distilgpt2_are_those_of_transformers_weights():
    found = report("inspect", folder_of(GPT2), "--prompt", "The cat")
    tokens = torch.tensor(found["probe"])
    span = tokens.shape[1] // 2
    model = transformers.AutoModel.from_pretrained(folder_of(GPT2), attn_implementation="eager")
    weights = torch.stack(model(tokens, output_attentions=True).attentions)
    induction = weights.diagonal(1 - span, 3, 4)[..., 1:].mean((1, 3)).flatten()
    previous = weights.diagonal(-1, 3, 4).mean((1, 3)).flatten()
    for key, exact in {"induction": induction, "previous_token": previous}.items():
        assert [head[key] for head in found["heads"]] == pytest.approx(exact.tolist(), abs=1e-4)
        assert exact.max() > 0.8 and exact.median() < 0.1


def test_a_heat_map_has_the_heads_weights_and_tokens(story_model, tmp_path):
    flags = ["inspect", story_model, "--prompt", "猫 </s\n"]
    program(*flags, "--layer", 1, "--head", 2, "--out", tmp_path / "head.SVG")
    picture = ElementTree.parse(tmp_path / "head.SVG").getroot()
    weights = [x for row in report(*flags)["heads"][6]["weights"] for x in row if x >= 0.004]
    cells = [float(x.get("opacity")) for x in picture.findall("{*}rect") if x.get("width") == "40"]
    assert cells == pytest.approx(weights, abs=1e-4)
    assert {"Layer 1, head 2", "猫", "·", "<", "↵"} <= set(picture.itertext())
    assert "excludes" in refusal(*flags, "--layer", 1, "--out", tmp_path / "page.html")

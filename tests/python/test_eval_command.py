"""`headwise eval` on a text, the best model of a run, and characters that a model never saw."""

import json
import math

import pytest
from conftest import headwise, metrics, refusal, said


def evaluate(*arguments, **options):
    return json.loads(headwise("eval", *arguments, "--json", **options))


def test_a_runs_own_held_out_text_gives_its_last_figure(story, story_model):
    text = story.read_text()
    found = evaluate(story_model, "--text", "-", input=text[int(len(text) * 0.9) :])
    assert found["loss"] == pytest.approx(metrics(story_model)[-1]["val_loss"], rel=1e-6)
    assert found["perplexity"] == pytest.approx(math.exp(found["loss"])) and "accuracy" not in found
    whole = evaluate(story_model, "--text", story)
    assert whole["held_out_loss"] == found["loss"] != whole["loss"] and "held_out_loss" not in found
    assert evaluate(story_model)["loss"] == found["loss"]


def test_unseen_characters_are_counted_and_fine_tuning_adds_them(story, story_model, tmp_path):
    other = tmp_path / "other.txt"
    other.write_text(story.read_text().replace("sat", "sßatZ"))
    found = evaluate(story_model, "--text", other)
    assert found["unseen"] == {"ß": 300, "Z": 300} and found["unseen_tokens"] == 600
    assert found["loss"] == evaluate(story_model, "--text", story)["loss"]
    assert '600 ("Z", "ß")' in headwise("eval", story_model, "--text", other)

    flags = ["--text", other, "--out", tmp_path / "tuned", "--set", "learning_rate=0.01"]
    assert '"Z", "ß"' in headwise("train", "--init", story_model, *flags, "--steps", 60)
    assert "sßatZ" in headwise(
        "generate", tmp_path / "tuned", "--prompt", "7 匹", "--temperature", 0
    )


@pytest.mark.parametrize("command", [["generate", "--tokens", 0], ["inspect"], ["eval"]])
def test_what_is_unseen_is_left_out_and_named_unless_it_is_everything(command, story_model):
    def given(text):
        flags = ["--text", "-"] if command == ["eval"] else ["--prompt", text]
        return [*command, story_model, *flags]

    assert '"犬"' in "".join(said(*given("sat 犬 on"), input="sat 犬 on".encode()))
    assert 'never saw any of this input: "犬"' in refusal(*given("犬犬"), input="犬犬")


def test_a_resumed_run_compares_its_best_model_on_the_new_sample(tmp_path):
    """The first sample is one easy window, whose loss no model reaches on the whole."""
    (tmp_path / "t.txt").write_text("abcd" * 93 + "abdcabcdbadc" * 2 + "dcba")
    train = ["train", "char-fast", "--text", tmp_path / "t.txt", "--out", tmp_path / "run"]
    train += ["--resume", "--set", "layers=1", "width=16", "context=8", "eval_every=10"]
    headwise(*train, "eval_sequences=1", "--steps", 20)
    easy = json.loads((tmp_path / "run/best/best.json").read_text())["val_loss"]
    headwise(*train, "eval_sequences=256", "--steps", 21)
    record = json.loads((tmp_path / "run/best/best.json").read_text())
    best = evaluate(tmp_path / "run/best", "--text", tmp_path / "t.txt")["held_out_loss"]
    assert easy < record["val_loss"] == pytest.approx(best)
    assert best <= metrics(tmp_path / "run")[-1]["val_loss"] + 1e-6


def test_the_best_model_is_kept_while_a_run_overfits(tmp_path):
    (tmp_path / "t.txt").write_text("abcd" * 90 + "abdcabcdbadc" * 4)
    small = ["--set", "layers=1", "width=16", "context=8", "eval_every=2", "--steps", 40]
    headwise("train", "char-fast", "--text", tmp_path / "t.txt", "--out", tmp_path / "run", *small)
    losses = {
        line["step"]: line["val_loss"] for line in metrics(tmp_path / "run") if "val_loss" in line
    }
    record = json.loads((tmp_path / "run/best/best.json").read_text())
    assert record == {"step": min(losses, key=losses.get), "val_loss": min(losses.values())}
    text = (tmp_path / "t.txt").read_text()
    best = evaluate(tmp_path / "run/best", "--text", "-", input=text[int(len(text) * 0.9) :])
    assert best["loss"] == pytest.approx(record["val_loss"]) and best["loss"] < losses[40]


def test_a_task_is_scored_on_its_held_out_sequences_and_a_foreign_best_is_kept(tmp_path):
    headwise("train", "reverse", "--out", tmp_path / "run", "--steps", 3)
    last, found = metrics(tmp_path / "run")[-1], evaluate(tmp_path / "run")
    assert (found["loss"], found["accuracy"]) == pytest.approx(
        (last["val_loss"], last["val_accuracy"])
    )
    (tmp_path / "best").mkdir()
    (tmp_path / "best/mine").write_text("")
    assert "move what is there" in refusal("train", "reverse", "--out", tmp_path)

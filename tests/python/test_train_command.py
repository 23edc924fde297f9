"""`headwise train` and `generate`, as a user runs them."""

import json
import os
import random
import resource
import shutil
import signal
import subprocess
import time
from xml.etree import ElementTree

import pytest
from conftest import PROGRAM, headwise, metrics, refusal, said


def tiny_run(story, directory, steps):
    settings = ["--set", "layers=1", "width=32", "context=16", "dropout=0.2", "eval_every=40"]
    run = ["--out", directory, "--steps", steps, "--device", "cpu"]
    return ["train", "char-fast", "--text", story, *settings, *run]


def start_and_wait_for(arguments, directory, lines):
    process = subprocess.Popen(
        [PROGRAM, *map(str, arguments)],
        stdout=subprocess.PIPE,
        text=True,
        preexec_fn=lambda: signal.signal(signal.SIGHUP, signal.SIG_DFL),  # even under nohup
    )
    assert process.stdout.readline().startswith("Training on cpu")
    while process.poll() is None:
        if (directory / "metrics.jsonl").read_text().count("\n") >= lines:
            break
        time.sleep(0.002)
    return process


def without_times(directory):
    return [{**line, "seconds": None} for line in metrics(directory)]


def test_reverse_is_learned_and_reported(tmp_path):
    output = headwise("train", "reverse", "--out", tmp_path, "--device", "cpu")
    assert "float32, flash backend" in output.splitlines()[0]
    assert "tokens/s" in output and "\r" not in output and "\x1b" not in output
    lines = metrics(tmp_path)
    assert [line["step"] for line in lines] == list(range(1, 401))
    assert [line["seconds"] for line in lines] == sorted(line["seconds"] for line in lines)
    assert [line["step"] for line in lines if "val_loss" in line] == [100, 200, 300, 400]
    assert lines[-1]["val_accuracy"] >= 0.99
    assert len(ElementTree.parse(tmp_path / "loss.svg").findall("{*}polyline")) == 2
    for prompt in ("abcdefghij>", "abcdefghij", "abcdefghij>jih"):
        assert headwise("generate", tmp_path, "--prompt", prompt) == "abcdefghij>jihgfedcba\n"
    question, answer = headwise("generate", tmp_path).strip().split(">")
    assert len(question) == 10 and answer == question[::-1]


def test_a_run_killed_at_random_moments_ends_bit_for_bit_the_same(story, tmp_path):
    alone, killed = tmp_path / "alone", tmp_path / "killed"
    headwise(*tiny_run(story, alone, 400))

    arguments = [*tiny_run(story, killed, 400), "--resume", "--save-every", 3]
    chance = random.Random(0)
    for lines in sorted(chance.sample(range(300), 6)):
        process = start_and_wait_for(arguments, killed, lines)
        time.sleep(chance.uniform(0, 0.02))
        process.kill()
        process.communicate()
        assert process.returncode == -signal.SIGKILL
    assert "Resuming after step" in headwise(*arguments)

    weights = "model.safetensors"
    assert (killed / weights).read_bytes() == (alone / weights).read_bytes()
    assert without_times(killed) == without_times(alone)
    assert {file.name for file in killed.iterdir()} == {file.name for file in alone.iterdir()}


@pytest.mark.parametrize("optimizer", ["muon", "adamw"])
def test_threads_that_give_way_change_no_bit(optimizer, story, tmp_path):
    """On one core, each of two threads is the other's busy neighbour."""
    settings = ["--set", f"optimizer={optimizer}", "clip=1", "bias=true", "--steps", 30]
    run = ["train", "char-fast", "--text", story, *settings, "--device", "cpu", "--threads", 2]
    one_core = [min(os.sched_getaffinity(0))]
    headwise(*run, "--out", tmp_path / "free")
    headwise(*run, "--out", tmp_path / "one", preexec_fn=lambda: os.sched_setaffinity(0, one_core))
    weights = [(tmp_path / name / "model.safetensors").read_bytes() for name in ("free", "one")]
    assert weights[0] == weights[1]


@pytest.mark.parametrize("stop", [signal.SIGINT, signal.SIGTERM, signal.SIGHUP])
def test_a_signal_saves_and_a_second_run_is_kept_out(stop, story, tmp_path):
    arguments = tiny_run(story, tmp_path, 10**6)
    process = start_and_wait_for(arguments, tmp_path, 5)
    try:
        assert "another run" in refusal(*arguments, "--resume")
    finally:
        process.send_signal(stop)
        output = process.communicate()[0]
    step = metrics(tmp_path)[-1]["step"]
    assert process.returncode == 128 + stop and f"saved at step {step}" in output
    assert f"Resuming after step {step}" in headwise(
        *tiny_run(story, tmp_path, step + 1), "--resume"
    )


def test_a_closed_pipe_saves(story, tmp_path):
    process = start_and_wait_for(tiny_run(story, tmp_path, 10**6), tmp_path, 5)
    process.stdout.close()
    assert process.wait(60) == 128 + signal.SIGPIPE
    step = metrics(tmp_path)[-1]["step"]
    assert f"after step {step}" in headwise(*tiny_run(story, tmp_path, step + 1), "--resume")


def test_a_signal_does_not_wait_for_the_rest_of_a_step(story, tmp_path):
    arguments = [*tiny_run(story, tmp_path, 5), "--set", f"accumulation={10**8}"]
    process = start_and_wait_for(arguments, tmp_path, 0)
    process.terminate()
    assert "saved at step 0" in process.communicate(timeout=60)[0]


def test_the_last_evaluation_comes_after_a_save_shows_progress_and_can_be_stopped(story, tmp_path):
    (tmp_path / "long.txt").write_bytes(story.read_bytes() * 3000)
    run = ["--text", tmp_path / "long.txt", "--out", tmp_path / "run", "--steps", "1"]
    command = [PROGRAM, "train", "char-small", *run, "--device", "cpu", "--threads", "1"]
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True) as process:
        try:
            assert "% of the held-out data scored" in process.stderr.readline()
            assert headwise("generate", tmp_path / "run", "--tokens", 1)
        finally:
            process.send_signal(signal.SIGINT)
    assert process.returncode == 130 and "val_loss" not in metrics(tmp_path / "run")[-1]


def test_a_run_that_diverged_resumes_with_a_lower_rate(story, tmp_path):
    def train(steps, rate):
        settings = ["optimizer=adamw", "warmup=2000", "weight_decay=1", f"learning_rate={rate}"]
        return [*tiny_run(story, tmp_path, steps), "--resume", "--set", *settings]

    headwise(*train(1, 1000))
    assert "lower learning rate" in refusal(*train(200, 1000))
    assert "Resuming after step 1" in headwise(*train(200, 0.01))
    assert metrics(tmp_path)[-1]["step"] == 200


def test_a_run_resumes_only_from_its_own_base_and_never_overwrites_it(story, story_model, tmp_path):
    def tune(base, out):
        return ["train", "--init", base, "--text", story, "--out", out, "--steps", 1, "--resume"]

    headwise(*tune(story_model, tmp_path / "first"))
    headwise(*tune(story_model, tmp_path / "second"))
    assert "the base model was" in refusal(*tune(tmp_path / "first", tmp_path / "second"))
    assert "would overwrite" in refusal(*tune(tmp_path / "first", tmp_path / "first"))
    moved = shutil.copytree(story_model, tmp_path / "moved")
    assert "Resuming" in headwise(*tune(moved, tmp_path / "second"))


def test_a_runs_folder_inside_its_text_folder_is_not_text(story, tmp_path):
    shutil.copy(story, tmp_path)
    headwise(*tiny_run(tmp_path, tmp_path / "run", 2))
    assert "Resuming" in headwise(*tiny_run(tmp_path, tmp_path / "run", 4), "--resume")


def test_a_full_disk_leaves_the_checkpoint_whole(story, tmp_path):
    headwise(*tiny_run(story, tmp_path, 5))
    before = (tmp_path / "checkpoint.safetensors").read_bytes()

    def limit_file_size():
        resource.setrlimit(resource.RLIMIT_FSIZE, (20_000, 20_000))

    arguments = [*tiny_run(story, tmp_path, 10), "--resume"]
    assert "cannot write" in refusal(*arguments, preexec_fn=limit_file_size)
    assert (tmp_path / "checkpoint.safetensors").read_bytes() == before
    headwise(*arguments)
    assert [line["step"] for line in metrics(tmp_path)] == list(range(1, 11))


def test_standard_input_gives_the_same_run_and_another_text_is_noticed(story, tmp_path):
    text = story.read_text(encoding="utf-8")
    headwise(*tiny_run(story, tmp_path / "file", 3))
    headwise(*tiny_run("-", tmp_path / "pipe", 3), input=text.replace("\n", "\r\n"))
    assert without_times(tmp_path / "pipe") == without_times(tmp_path / "file")
    message = refusal(*tiny_run("-", tmp_path / "pipe", 3), "--resume", input=text + "1")
    assert "the text was" in message


def test_generate_streams_utf8_past_the_context(story_model):
    arguments = ["generate", story_model, "--prompt", "7 匹", "--tokens", 300, "--seed", 1]
    text = headwise(*arguments)
    assert text.startswith("7 匹の猫 😺") and len(text) == 3 + 300 + 1
    assert headwise(*arguments) == text
    assert headwise("generate", story_model, "--prompt", "mat 1.\r\n2", "--tokens", 1)


def test_generate_says_what_the_model_saw_of_a_long_prompt(story, story_model):
    prompt = story.read_text()[:100]
    shown, notice = said("generate", story_model, "--prompt", prompt, "--tokens", 0)
    assert shown == prompt[-64:] + "\n" and "100 tokens" in notice and "last 64" in notice


def test_every_file_is_trained_on_and_held_out_from(tmp_path):
    texts = {"a.txt": "abcabd" * 200 + "\n", "b.txt": "xyzzy " * 16 + "xyz\n"}
    (tmp_path / "books").mkdir()
    for name, text in texts.items():
        (tmp_path / "books" / name).write_text(text)
    output = headwise(*tiny_run(tmp_path / "books", tmp_path / "run", 200))
    assert "Read 1301 characters from 2 files" in output and "books/b.txt\n" in output

    def scores(*text, **options):
        return json.loads(headwise("eval", tmp_path / "run", "--json", "--text", *text, **options))

    last = metrics(tmp_path / "run")[-1]["val_loss"]
    ends = "".join(text[int(len(text) * 0.9) :] for text in texts.values())
    assert scores("-", input=ends)["loss"] == pytest.approx(last, rel=1e-5)
    assert scores(tmp_path / "books")["held_out_loss"] == pytest.approx(last, rel=1e-5)
    assert scores(tmp_path / "books/b.txt")["loss"] < 1
    joined = [*tiny_run("-", tmp_path / "run", 201), "--resume"]
    assert "the held-out text was" in refusal(*joined, input="".join(texts.values()))


def test_a_newer_format_is_refused(story_model, tmp_path):
    copy = shutil.copytree(story_model, tmp_path / "copy")
    description = json.loads((copy / "model.json").read_bytes())
    (copy / "model.json").write_text(json.dumps({**description, "format_version": 99}))
    assert "version 99, which is newer" in refusal("generate", copy)


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        (["revers"], "reverse"),
        (["char-small"], "--text"),
        (["reverse", "--text", "x"], "no --text"),
        (["reverse", "--set", "layer=2"], "model.layers"),
        (["reverse", "--set", "heads=5"], "must divide"),
        (["reverse", "--set", "width=1000000"], "too large"),
        (["reverse", "--steps", "0"], "train.steps"),
        (["reverse", "--device", "cuda:99"], "cuda:99"),
        (["reverse", "--device", "cpu", "--cuda-graph"], "needs a GPU"),
        (["reverse", "--cuda-graph", "--no-cuda-graph"], "not both"),
    ],
)
def test_a_mistake_is_named_and_leaves_no_directory(arguments, words, tmp_path):
    assert words in refusal("train", *arguments, "--out", tmp_path / "run")
    assert not (tmp_path / "run").exists()


def test_each_backend_trains_alike_and_is_named(tmp_path):
    losses = {}
    for backend in ("flash", "torch", "reference"):
        flags = ["--steps", 20, "--device", "cpu", "--backend", backend]
        assert f"{backend} backend" in headwise(
            "train", "sort", "--out", tmp_path / backend, *flags
        )
        losses[backend] = [line["loss"] for line in metrics(tmp_path / backend)]
    assert losses["flash"] == pytest.approx(losses["reference"], abs=1e-4)
    assert losses["torch"] == pytest.approx(losses["reference"], abs=1e-4)
    weights = {(tmp_path / backend / "model.safetensors").read_bytes() for backend in losses}
    assert len(weights) == 3  # each backend rounds in its own way
    assert "flash or torch" in refusal("generate", tmp_path / "flash", "--backend", "fast")


def test_init_follows_the_recipes_attention_and_else_the_bases(tmp_path, story, story_model):
    def attention_after(base, model, name):
        (tmp_path / "recipe.json").write_text(json.dumps({"model": model, "train": {"steps": 1}}))
        out = tmp_path / name
        headwise("train", tmp_path / "recipe.json", "--init", base, "--text", story, "--out", out)
        return json.loads((out / "model.json").read_text())["recipe"]["model"]["attention"]

    assert attention_after(story_model, {"attention": "per-head"}, "split") == "per-head"
    assert attention_after(tmp_path / "split", {}, "kept") == "per-head"
    assert attention_after(tmp_path / "split", {"attention": "fused"}, "joined") == "fused"


def test_generation_ends_before_the_stop_text(story_model):
    flags = ["generate", story_model, "--prompt", "17 匹の猫", "--temperature", 0, "--tokens", 30]
    whole = headwise(*flags)
    assert headwise(*flags, "--stop", "😺 sat") == whole[: whole.index("😺 sat")] + "\n"
    assert headwise(*flags, "--stop", whole[-3:-1] + "never") == whole
    assert "empty" in refusal(*flags, "--stop", "")

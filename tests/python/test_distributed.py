"""Several processes train as one does, on loopback."""

import contextlib
import json
import os
import random
import signal
import socket
import subprocess
import sys
import time
from pathlib import Path

import numpy as np
import pytest
from conftest import (
    BUILD,
    PROGRAM,
    STAND_IN,
    losses,
    metrics,
    probe,
    refusal,
    run,
    stand_in,
    write_dates,
)
from safetensors.numpy import load_file, save_file
from test_stand_in import read_checkpoint


def torchrun(count, *flags):
    launcher = [sys.executable, "-m", "torch.distributed.run", "--no-python"]
    place = ["--master-addr", "127.0.0.1", "--master-port", free_port()]
    return [*launcher, *place, "--nproc-per-node", count, *flags]


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as server:
        return server.getsockname()[1]


def environment(rank, count, port, timeout=60):
    names = {"RANK": rank, "WORLD_SIZE": count, "MASTER_ADDR": "127.0.0.1", "MASTER_PORT": port}
    names |= {"OMP_NUM_THREADS": 1, "HEADWISE_RANK_TIMEOUT": timeout}
    return os.environ | {name: str(value) for name, value in names.items()}


@contextlib.contextmanager
def ranks(commands, timeout=60):
    """Starts them as torchrun does, which itself takes seconds to start."""
    port, pipes = free_port(), {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
    processes = [
        subprocess.Popen(
            map(str, each), env=environment(rank, len(commands), port, timeout), **pipes
        )
        for rank, each in enumerate(commands)
    ]
    try:
        yield processes
    finally:
        for process in processes:
            process.kill()
            process.communicate()


def together(commands, status=0):
    """What each rank prints, on standard output and standard error."""
    with ranks(commands) as processes:
        printed = [process.communicate(timeout=120) for process in processes]
        assert [process.returncode for process in processes] == [status] * len(commands), printed
    return printed


def small_run(story, out, steps, *settings):
    sizes = ["--set", "layers=1", "width=32", "context=16", "batch=7", *settings]
    run = ["--out", out, "--steps", steps, "--device", "cpu", "--resume"]
    return [PROGRAM, "train", "char-fast", "--text", story, *run, *sizes]


def wait_for_step(directory, step):
    file, deadline = directory / "metrics.jsonl", time.monotonic() + 120
    while not file.exists() or file.read_text().count("\n") < step:
        assert time.monotonic() < deadline
        time.sleep(0.002)


def figures(directory):
    return [line[key] for line in metrics(directory) for key in line if key != "seconds"]


@pytest.mark.parametrize("optimizer", ["adamw", "muon"])
@pytest.mark.parametrize("recipe", ["char-small", "pairs"])
def test_the_losses_are_those_of_one_process(recipe, optimizer, story, tmp_path):
    dates = write_dates(tmp_path / "dates.csv", 300)
    data = ["--data", dates] if recipe == "pairs" else ["--text", story]
    settings = ["layers=1", "width=32", "batch=7", "accumulation=2", "clip=0.5", "warmup=10"]
    settings += ["dropout=0", "eval_every=25", f"optimizer={optimizer}"]
    command = [
        PROGRAM,
        "train",
        recipe,
        *data,
        "--steps",
        50,
        "--device",
        "cpu",
        "--set",
        *settings,
    ]
    run(*command, "--out", tmp_path / "1")
    for count in (2, 3):
        folders = [tmp_path / str(count), *[tmp_path / "unused"] * (count - 1)]
        first, *others = together([[*command, "--out", folder] for folder in folders])
        assert f"{count} processes" in first[0] and set(others) == {("", "")}
        assert figures(folders[0]) == pytest.approx(figures(tmp_path / "1"), abs=1e-4)
    assert not (tmp_path / "unused").exists()


def test_a_run_moves_between_counts_even_with_more_ranks_than_rows(story, tmp_path):
    settings = ["batch=2", "warmup=100", "eval_every=10", "eval_sequences=2"]
    run(*small_run(story, tmp_path / "alone", 30, *settings))
    for count, steps in ((2, 10), (3, 20), (1, 30)):
        together([small_run(story, tmp_path / "moved", steps, *settings)] * count)
    assert losses(tmp_path / "moved") == pytest.approx(losses(tmp_path / "alone"), abs=1e-4)


def test_in_float16_all_ranks_skip_the_same_steps(story, tmp_path):
    """Each run resumes at a scale that is too high, which on 3 ranks only the first 2 can see."""
    for count in (1, 3):
        out, settings = tmp_path / str(count), ["batch=2", "warmup=100", "accumulation=2"]
        together([[*small_run(story, out, 10, *settings), "--dtype", "float16"]] * count)
        header, tensors = read_checkpoint(out)
        header = json.dumps(header | {"loss_scale": 2.0**30})
        save_file(tensors, out / "checkpoint.safetensors", {"headwise.checkpoint": header})
        together([[*small_run(story, out, 40, *settings), "--dtype", "float16"]] * count)
        header, tensors = read_checkpoint(out)
        skipped = 40 - tensors["optimizer.token_embedding.steps"]
        assert 5 < skipped < 25 and header["loss_scale"] == 2.0 ** (30 - skipped)
        assert losses(out)[-1] < losses(out)[0] - 0.5  # one rank that took a step would give NaN
    # A rank's gradients are of its own share, so later the two may overflow at different scales.
    assert losses(tmp_path / "3")[:20] == pytest.approx(losses(tmp_path / "1")[:20], abs=5e-3)


def test_a_rank_killed_at_a_random_moment_changes_no_bit(story, tmp_path):
    def command(name):
        return [*small_run(story, tmp_path / name, 300, "dropout=0.2"), "--save-every", 7]

    together([command("unbroken")] * 2)
    launch = map(str, [*torchrun(2, "--max-restarts", 2), *command("killed")])
    one_thread = os.environ | {"OMP_NUM_THREADS": "1"}
    with subprocess.Popen(launch, stdout=subprocess.PIPE, text=True, env=one_thread) as launcher:
        children = Path(f"/proc/{launcher.pid}/task/{launcher.pid}/children")
        for rank, steps in ((1, range(10, 80)), (0, range(150, 220))):
            wait_for_step(tmp_path / "killed", random.Random(rank).choice(steps))
            os.kill(int(children.read_text().split()[rank]), signal.SIGKILL)
        assert launcher.communicate(timeout=120)[0].count("Resuming after step") == 2
    assert launcher.returncode == 0
    weights = [(tmp_path / x / "model.safetensors").read_bytes() for x in ("unbroken", "killed")]
    assert weights[0] == weights[1]
    assert figures(tmp_path / "killed") == figures(tmp_path / "unbroken")


def test_a_signal_to_one_rank_stops_and_saves_for_all(story, tmp_path):
    with ranks([small_run(story, tmp_path, 10**6, "eval_every=2")] * 3) as processes:
        wait_for_step(tmp_path, 10)
        processes[2].terminate()
        printed = [process.communicate(timeout=30) for process in processes]
    assert f"saved at step {metrics(tmp_path)[-1]['step']}." in printed[0][0]
    assert [errors for _, errors in printed] == [""] * 3


@pytest.mark.parametrize("fate", [signal.SIGKILL, signal.SIGSTOP])
def test_a_dead_or_silent_rank_ends_the_run_and_leaves_the_checkpoint(fate, story, tmp_path):
    command = [*small_run(story, tmp_path, 10**6), "--save-every", 5]
    with ranks([command] * 2, timeout=5) as (first, second):
        wait_for_step(tmp_path, 10)
        second.send_signal(fate)
        assert "rank 0 has no contact" in first.communicate(timeout=60)[1]
        assert first.returncode == 1
    step = metrics(tmp_path)[-1]["step"]
    assert "Resuming after step" in run(*small_run(story, tmp_path, step + 1))


def test_all_ranks_agree_that_a_run_diverged(story, tmp_path):
    command = small_run(story, tmp_path, 200, "optimizer=adamw", "learning_rate=1e9")
    (_, first), (_, second) = together([command] * 2, status=1)
    assert "not finite at step" in first and first == second


def test_a_rank_with_other_data_or_another_recipe_is_named(story, tmp_path):
    (tmp_path / "other.txt").write_bytes(story.read_bytes() + b"1")
    usual = small_run(story, tmp_path / "run", 5)
    for _, errors in together(
        [usual, usual, small_run(tmp_path / "other.txt", tmp_path / "run", 6, "seed=2")], status=1
    ):
        for words in (
            "rank 2 has another run",
            "the text is",
            "train.seed is 2",
            "train.steps is 6",
        ):
            assert words in errors
    assert not (tmp_path / "run").exists()


def test_a_launch_that_cannot_work_is_refused_in_words(tmp_path):
    flags, first = ["reverse", "--out", tmp_path / "run"], environment(0, 2, free_port(), timeout=1)
    assert "without c10d" in stand_in("train", *flags, ok=False, env=first)
    assert "rank 1 did not join" in refusal("train", *flags, env=first)
    assert "RANK must be" in refusal("train", *flags, env=first | {"RANK": "2"})
    assert "one process" in refusal("sweep", *flags, "--vary", "heads=1,2", env=first)
    assert not (tmp_path / "run").exists()


def test_a_rank_with_no_gpu_of_its_own_is_refused(tmp_path):
    command = [STAND_IN, "train", "reverse", "--out", tmp_path]
    third = environment(2, 3, free_port()) | {"LOCAL_RANK": "2"}  # the stand-in has two
    assert "local rank 2 needs a GPU of its own" in run(*command, ok=False, env=third)


def test_a_rank_with_no_local_rank_takes_the_first_gpu(story_model):
    pod = os.environ | {"RANK": "5", "WORLD_SIZE": "8"}
    assert stand_in("generate", story_model, "--tokens", 3, env=pod)


def test_a_gpu_under_torchrun_goes_on_without_a_graph_unless_it_must(tmp_path):
    alone = environment(0, 1, free_port()) | {"TORCHELASTIC_RUN_ID": "one"}
    train = ["train", "reverse", "--steps", 5, "--dtype", "float32", "--out", tmp_path]
    assert "under torchrun" in stand_in(*train, "--cuda-graph", env=alone, ok=False)
    first, second, *_ = stand_in(*train, env=alone).splitlines()
    assert "no graph" in first and "under torchrun" in second


def test_a_users_own_model_trains_as_with_accumulation_and_ends_the_same_on_all(tmp_path):
    probe("ranks", tmp_path / "alone")
    together([[BUILD / "tests/probe", "ranks", tmp_path / "three"]] * 3)
    alone = load_file(tmp_path / "alone.0")
    first, *others = (load_file(tmp_path / f"three.{rank}") for rank in range(3))
    for name in ("weights", "losses"):
        np.testing.assert_allclose(first[name], alone[name], atol=1e-5)
    for other in others:
        assert all(np.array_equal(other[x], first[x]) for x in ("weights", "losses", "buffer"))
        assert other["loss_with_dropout"] != first["loss_with_dropout"]
        assert other["next_random_number"] == first["next_random_number"]


def test_a_batch_cut_at_random_has_the_loss_and_gradients_of_the_whole(tmp_path):
    probe("parts", tmp_path / "1")
    for count in (2, 3):
        together([[BUILD / "tests/probe", "parts", tmp_path / str(count)]] * count)
    for name in ("1.0", "2.0", "2.1", "3.0", "3.2"):
        found = load_file(tmp_path / name)
        np.testing.assert_allclose(found["actual"], found["expected"], atol=1e-5)
    assert (found["cuts"][:, 0] == 0).any()  # an empty part


def test_the_store_listens_only_on_the_masters_address(story, tmp_path):
    with ranks([small_run(story, tmp_path, 10**6)] * 2) as (first, _):
        wait_for_step(tmp_path, 1)
        own = {os.readlink(each) for each in Path(f"/proc/{first.pid}/fd").iterdir()}
        tables = (Path(f"/proc/{first.pid}/net/{name}").read_text() for name in ("tcp", "tcp6"))
        rows = [line.split() for table in tables for line in table.splitlines()]
    listening = {row[1][:-5] for row in rows if row[3] == "0A" and f"socket:[{row[9]}]" in own}
    assert listening == {"0100007F"}


def test_the_examples_run_under_torchrun(tmp_path):
    assert run(*torchrun(2), BUILD / "examples/data_parallel").count("loss") == 1
    first, second = together([[BUILD / "examples/own_model", tmp_path]] * 2)
    assert first == second

"""Runs the built programs."""

import datetime
import fcntl
import json
import os
import random
import socket
import sys
from pathlib import Path

import forked
import pytest

ROOT = Path(__file__).resolve().parents[2]
BUILD = ROOT / "build"
PROGRAM = BUILD / "bin" / "headwise"
STAND_IN = BUILD / "tests" / "headwise-stand-in"


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport():
    """CI has everything that a test could lack."""
    report = yield
    if report.skipped and os.environ.get("HEADWISE_NO_SKIPS"):
        report.outcome, report.longrepr = "failed", report.longrepr[-1]
    return report


pytest_make_collect_report = pytest_runtest_makereport


def run(program, *arguments, ok=True, **options):
    result = forked.run([program, *map(str, arguments)], **options)
    result.stdout, result.stderr = result.stdout.decode(), result.stderr.decode()
    if ok:
        assert result.returncode == 0, result.stderr
    else:
        assert 0 < result.returncode < 128, result.stdout + result.stderr
        assert result.stderr and "frame #" not in result.stderr
        assert "Exception raised" not in result.stderr
    return result.stdout if ok else result.stderr


def headwise(*arguments, **options):
    """What the program prints."""
    return run(PROGRAM, *arguments, **options)


def refusal(*arguments, **options):
    """The message of a command that must fail without a stack trace."""
    return run(PROGRAM, *arguments, ok=False, **options)


def said(*arguments, **options):
    """What the program prints, and what it says beside that on standard error."""
    result = forked.run([PROGRAM, *map(str, arguments)], **options)
    assert result.returncode == 0, result.stderr
    return result.stdout.decode(), result.stderr.decode()


def probe(*arguments, **options):
    return run(BUILD / "tests" / "probe", *arguments, **options)


def stand_in(*arguments, **options):
    """The program on the stand-in for CUDA. Nothing that it does is a result from a GPU."""
    return run(STAND_IN, *arguments, **options)


def torchrun(script, *arguments):
    """What a Python script prints in two processes."""
    with socket.socket() as finder:
        finder.bind(("127.0.0.1", 0))
        port = finder.getsockname()[1]
    launcher = ["-m", "torch.distributed.run", "--nproc-per-node=2", "--master-addr=127.0.0.1"]
    command = [*launcher, f"--master-port={port}", script, *arguments]
    return run(sys.executable, *command, env=os.environ | {"GLOO_SOCKET_IFNAME": "lo"})


def losses(directory):
    return [line["loss"] for line in metrics(directory)]


def metrics(directory):
    return [json.loads(line) for line in (directory / "metrics.jsonl").read_text().splitlines()]


@pytest.fixture(scope="session")
def tuned_cache(tmp_path_factory):
    """A cache with the stand-in's profile, in which the slow emulator wins no call."""
    cache = tmp_path_factory.mktemp("cache")
    stand_in("tune", env=os.environ | {"XDG_CACHE_HOME": str(cache)})
    return cache


@pytest.fixture
def tuned(tuned_cache, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tuned_cache))


@pytest.fixture(scope="session")
def story(tmp_path_factory):
    path = tmp_path_factory.mktemp("text") / "story.txt"
    lines = (f"{n} 匹の猫 😺 sat on </script> mat {n % 7}.\n" for n in range(300))
    path.write_text("".join(lines), encoding="utf-8")
    return path


@pytest.fixture(scope="session")
def story_model(tmp_path_factory, story):
    directory = tmp_path_factory.mktemp("model")
    headwise("train", "char-fast", "--text", story, "--out", directory, "--steps", 80)
    return directory


@pytest.fixture(scope="session")
def small_llama(tmp_path_factory):
    from test_pretrained import save_small_llama

    return save_small_llama(tmp_path_factory.mktemp("llama"))


def write_dates(path, count=4000):
    chance, first = random.Random(0), datetime.date(1950, 1, 1)
    days = (first + datetime.timedelta(chance.randrange(36500)) for _ in range(count))
    path.write_text("input,answer\n" + "".join(f'"{d:%B} {d.day}, {d.year}",{d}\n' for d in days))
    return path


@pytest.fixture(scope="session")
def dates_model(tmp_path_factory):
    """The first worker that needs it trains it for all."""
    folder = tmp_path_factory.getbasetemp()
    folder = folder.parent if "PYTEST_XDIST_WORKER" in os.environ else folder
    with (folder / "dates.lock").open("w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        if not (folder / "dates").exists():
            data = write_dates(folder / "dates.csv")
            headwise("train", "pairs", "--data", data, "--out", folder / "dates", "--steps", 200)
    return folder / "dates"

"""scripts/gpu-check goes on past any failure, and keeps what each check printed."""

import subprocess
import sys
import tarfile
import time
from pathlib import Path

import pytest
from conftest import ROOT, run
from gpu_check import Check, run_checks


def python_check(name, code, seconds=60):
    return Check(name, seconds, lambda shell: shell.run(sys.executable, "-uc", code).strip())


def test_a_failure_a_crash_or_a_hang_stops_no_other_check(tmp_path, capsys):
    checks = [
        python_check("fails", "print('the cause'); print('more'); exit(3)"),
        python_check("crashes", "import os; os.abort()"),
        python_check("hangs", "import time; print('so far'); time.sleep(600)", seconds=3),
        Check("misreads", 60, lambda shell: {}["rows"]),
        python_check("works", "print('all is well')"),
    ]
    assert run_checks(checks, tmp_path / "logs", tmp_path / "out") == 4
    table = capsys.readouterr().out
    assert table == (tmp_path / "out/table.txt").read_text()
    for words in ("exit status 3", "    the cause", "timed out", "KeyError", "s  all is well"):
        assert words in table
    assert {file.name for file in (tmp_path / "out").iterdir()} == {"table.txt", "logs.tar.gz"}
    with tarfile.open(tmp_path / "out/logs.tar.gz") as archive:
        assert b"\nso far\n" in archive.extractfile("logs/hangs.log").read()


def test_no_check_outlives_a_run_that_is_killed(tmp_path):
    check = f"sleep 600 & echo $! >{tmp_path}/partial; mv {tmp_path}/partial {tmp_path}/pid; wait"
    shell = f"gpu_check.Shell(gpu_check.Path('{tmp_path}/log'), gpu_check.time.monotonic() + 600)"
    code = f"import gpu_check; {shell}.run('sh', '-c', '{check}')"

    def wait_until(holds):
        deadline = time.monotonic() + 60
        while not holds():
            assert time.monotonic() < deadline
            time.sleep(0.01)

    with subprocess.Popen([sys.executable, "-c", code], cwd=ROOT / "scripts") as process:
        wait_until((tmp_path / "pid").exists)
        process.kill()
    wait_until(lambda: not Path("/proc", (tmp_path / "pid").read_text().strip(), "exe").exists())


@pytest.mark.parametrize("option", ["dropout", "packed", "padded", "bias"])
def test_a_wrong_or_broken_peer_is_named_and_stops_no_other(option, monkeypatch):
    peers = pytest.importorskip("gpu_peers")

    def contenders(problem):
        right = problem.ours("flash")
        return {
            "wrong": lambda: lambda q, k, v: 1.1 * right(q, k, v),
            "broken": lambda: {}["kernel"],
            "right": lambda: right,
        }

    monkeypatch.setattr(peers.Problem, "contenders", contenders)
    peers.torch.manual_seed(0)
    results = peers.report(peers.Row((2, 8, 300, 32), option=option), "cpu", timed=False)
    assert "differs from the reference" in results["wrong"]["failed"]
    assert "KeyError" in results["broken"]["failed"]
    assert results["right"] == {}


def test_a_failed_build_stops_the_rest(tmp_path):
    checks = [python_check("build", "exit(1)"), python_check("next", "")]
    assert run_checks(checks, tmp_path / "logs", tmp_path) == 1
    assert not (tmp_path / "logs/next.log").exists()


def test_an_unknown_check_is_refused_with_the_names():
    assert "fused-kernels" in run(ROOT / "scripts/gpu-check", "--only", "nothing", ok=False)


def test_the_check_of_the_package_passes_on_the_cpu():
    assert "on cpu" in run(sys.executable, ROOT / "tests/python/package_on_device.py", "cpu")

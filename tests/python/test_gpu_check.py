"""scripts/gpu-check goes on past any failure, and keeps what each check printed."""

import sys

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
    assert run_checks(checks, tmp_path) == 4
    table = capsys.readouterr().out
    assert table == (tmp_path / "table.txt").read_text()
    for words in ("exit status 3", "    the cause", "timed out", "KeyError", "s  all is well"):
        assert words in table
    assert "\nso far\n" in (tmp_path / "hangs.log").read_text()


def test_a_failed_build_stops_the_rest(tmp_path):
    assert run_checks([python_check("build", "exit(1)"), python_check("next", "")], tmp_path) == 1
    assert not (tmp_path / "next.log").exists()


def test_an_unknown_check_is_refused_with_the_names():
    assert "fused-kernels" in run(ROOT / "scripts/gpu-check", "--only", "nothing", ok=False)


def test_the_check_of_the_package_passes_on_the_cpu():
    assert "on cpu" in run(sys.executable, ROOT / "tests/python/package_on_device.py", "cpu")

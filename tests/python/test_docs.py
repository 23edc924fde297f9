"""The docs' code comes from examples that CI runs, and their commands and links work."""

import re
import shlex

import pytest
from conftest import ROOT, headwise, write_dates

PAGES = [ROOT / "README.md", ROOT / "CHANGELOG.md", *sorted((ROOT / "docs").glob("*.md"))]
each_page = pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)


def blocks(page, languages):
    return re.findall(rf"```(?:{languages})\n(.*?)```", page.read_text(), re.DOTALL)


@each_page
def test_code_comes_from_an_example(page):
    files = [*(ROOT / "examples").glob("*.*"), ROOT / "tests/consumer/CMakeLists.txt"]
    examples = " ".join(" ".join(file.read_text().split()) for file in files)
    for block in blocks(page, "cpp|python|cmake"):
        assert " ".join(block.split()) in examples


@each_page
def test_links_lead_somewhere(page):
    for target, anchor in re.findall(r"\]\(([^):#]*)#?([^):]*)\)", page.read_text()):
        path = page.parent / target if target else page
        assert path.exists()
        if anchor:
            assert f"# {anchor}\n" in re.sub(r"(?<!#) ", "-", path.read_text().lower())


def test_commands_run(tmp_path):
    lines = [line for page in PAGES for block in blocks(page, "sh") for line in block.splitlines()]
    commands = [
        shlex.split(line, comments=True)[1:] for line in lines if re.match(r"\S*headwise ", line)
    ]
    (tmp_path / "book.txt").write_text("The cat sat on the mat because it was tired.\n" * 99)
    write_dates(tmp_path / "dates.csv", 50)
    quickly = {"train": ["--steps", 2], "bench": ["--seconds", 0], "compare": ["--seconds", 0]}
    quickly["sweep"] = quickly["train"]
    # A small model stands in for the download.
    headwise(
        "train",
        "char-small",
        "--text",
        "book.txt",
        "--out",
        "distilgpt2",
        "--steps",
        1,
        cwd=tmp_path,
    )
    assert len(commands) > 10
    for command in commands:
        one_row = ["--row", "toy"] if command[0] == "bench" else []
        assert headwise(*command, *quickly.get(command[0], []), *one_row, cwd=tmp_path)


@pytest.mark.parametrize(
    "command",
    [
        "train",
        "sweep",
        "eval",
        "generate",
        "export",
        "inspect",
        "attend",
        "compare",
        "bench",
        "tune",
    ],
)
def test_help_has_an_example(command):
    assert f"Examples:\n  headwise {command}" in headwise(command, "--help")

"""The docs' code comes from examples that CI runs, and their commands and links work."""

import re
import subprocess

import pytest
from conftest import ROOT, headwise, write_dates

PAGES = [ROOT / "README.md", ROOT / "CHANGELOG.md", ROOT / "CONTRIBUTING.md"]
PAGES += [*sorted((ROOT / "docs").glob("*.md"))]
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
            headings = re.findall(r"^#+ (.*)", path.read_text().lower(), re.MULTILINE)
            assert anchor in [re.sub(r"[^\w-]", "", line.replace(" ", "-")) for line in headings]


def run_as_typed(pages, folder):
    """Every line but those that install or download, through a shell, and for only a moment."""
    quickly = {"train": ["--steps", 2], "bench": ["--seconds", 0, "--row", "toy"]}
    quickly |= {"sweep": quickly["train"], "resume": ["--steps", 3], "compare": ["--seconds", 0]}
    lines = [line for page in pages for block in blocks(page, "sh") for line in block.splitlines()]
    count = 0
    for line in lines:
        if line.startswith("seq "):
            subprocess.run(line, shell=True, check=True, cwd=folder)
        elif re.match(r"\S*headwise ", line):
            words = subprocess.check_output(f"printf '%s\\0' {line}", shell=True, cwd=folder)
            command = words.decode().split("\0")[1:-1]
            if command[0] == "compare" and "--batch" in command:
                command[command.index("--batch") + 1] = 1
            if "char-gpu-fast" in command:  # its lengths take the place of --steps
                command = [re.sub(r"^steps=.*", "steps=21,22", word) for word in command]
                headwise(*command, "--set", "layers=1", "context=4", "width=12", cwd=folder)
                assert len([*folder.glob("runs/fewest-steps/**/model.json")]) >= 16
                continue
            assert headwise(*command, *quickly.get(command[0], []), cwd=folder)
            count += 1
    return count


def test_the_readmes_commands_need_only_the_checkout(story_model, tmp_path):
    (tmp_path / "docs").symlink_to(ROOT / "docs")
    (tmp_path / "distilgpt2").symlink_to(story_model)  # it stands in for the download
    assert run_as_typed(PAGES[:1], tmp_path) > 5


def test_commands_run(tmp_path):
    (tmp_path / "book.txt").write_text("The cat sat on the mat because it was tired.\n" * 99)
    write_dates(tmp_path / "dates.csv", 50)
    flags = ["--text", "book.txt", "--out", "distilgpt2", "--steps", 1, "--set", "layers=1"]
    headwise("train", "char-small", *flags, cwd=tmp_path)
    assert run_as_typed(PAGES[1:], tmp_path) > 10


@pytest.mark.parametrize(
    "command",
    [
        "train",
        "resume",
        "sweep",
        "plot",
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

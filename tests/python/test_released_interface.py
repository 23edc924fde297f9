"""The flags and Python names of the first release, in tests/released. Never regenerate them."""

import inspect
import json
import re

import pytest
from conftest import ROOT, headwise

RELEASED = json.loads((ROOT / "tests/released/names.json").read_text())


@pytest.mark.parametrize("command", RELEASED["flags"])
def test_every_released_flag_is_still_there(command):
    text = headwise(*command.split(), "--help")
    assert set(RELEASED["flags"][command].split()) <= set(re.findall(r"--[a-z-]+", text))


def test_every_released_python_name_takes_the_same_arguments():
    pytest.importorskip("torch")
    import headwise as package

    for name, released in RELEASED["python"].items():
        function = package
        for part in name.split("."):
            function = getattr(function, part)
        now = [
            str(parameter.replace(annotation=parameter.empty))
            for parameter in inspect.signature(function).parameters.values()
        ]
        assert now[: len(released["positional"])] == released["positional"], name
        assert set(released["keywords"]) <= set(now), name
    assert set(RELEASED["options"].split()) <= set(package.AttentionOptions.__annotations__)
    assert set(RELEASED["attributes"].split()) <= set(dir(package.MultiHeadAttention(8, 2)))

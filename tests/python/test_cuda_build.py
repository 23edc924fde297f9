"""When the CUDA kernel is built, beside a made-up nvcc and nvidia-smi."""

import os

import pytest
from conftest import ROOT, run
from loop_budget import WORK, hot_loop

PROJECT = f"""
cmake_minimum_required(VERSION 3.25)
project(trial NONE)
include({ROOT}/cmake/Nvcc.cmake)
"""


def configure(folder, capability, nvcc, *flags, **options):
    for name, script in {"nvidia-smi": f"echo {capability}", "nvcc": nvcc}.items():
        (folder / name).write_text(f"#!/bin/sh\n{script}\n")
        (folder / name).chmod(0o755)
    (folder / "CMakeLists.txt").write_text(PROJECT)
    command = ["cmake", "-G", "Ninja", "-S", folder, "-B", folder / "build", *flags]
    path = {"PATH": f"{folder}:{os.environ['PATH']}"}
    compiler = f"-DCUDAToolkit_NVCC_EXECUTABLE={folder}/nvcc"
    return run(*command, compiler, env=os.environ | path, **options)


@pytest.mark.parametrize(
    ("capability", "nvcc", "words"),
    [
        ("9.0", "true", "kernels: built"),
        ("12.0", "true", "kernels: built"),
        ("7.5", "true", "kernels: only the layers'"),
        ("7.0", "true", "not built, because no GPU here has compute capability 7.5"),
        ("9.0", "echo unsupported GNU version >&2; false", "unsupported GNU version"),
    ],
)
def test_by_default_the_kernel_is_built_only_where_it_can_be(capability, nvcc, words, tmp_path):
    assert words in configure(tmp_path, capability, nvcc)


def test_asking_for_a_kernel_that_cannot_be_built_is_an_error(tmp_path):
    message = configure(tmp_path, "9.0", "false", "-DHEADWISE_CUDA_KERNEL=ON", ok=False)
    assert "cannot compile" in message


def test_a_spill_past_the_budget_fails_the_build():
    warning = "ptxas warning : Registers are spilled to local memory in function '_Z1kv', 40 bytes"
    nvcc = ["sh", "-c", f'echo "{warning} spill stores, 48 bytes spill loads" >&2']
    assert "at most 40 bytes" in run(ROOT / "scripts/spill_budget.py", 40, *nvcc)
    assert "_Z1kv spills 40 bytes" in run(ROOT / "scripts/spill_budget.py", 39, *nvcc, ok=False)


def test_the_hot_loop_runs_all_the_work_and_skips_what_it_may():
    code = [
        "MOV R0, RZ",
        "@P0 BRA 0x40",  # over a copy
        "LDGSTS",
        "IADD3",
        "@P1 BRA 0x70",  # over a mask
        "FSEL",
        "FSEL",
        "HMMA",
        "@P2 BRA 0x10",
        "@P3 BRA 0x0",  # an outer loop
        "EXIT",
    ]
    assert hot_loop(code, WORK) == [*code[1:5], *code[7:9]]
    assert hot_loop(code, WORK + "|FSEL") == code[1:9]

"""`gpudebug doctor`, and the variables that it knows to do nothing."""

import re
import sys
from pathlib import Path

import pytest
import torch

from pytest_gpudebug.stacks.torch import variables

DOCTOR = [sys.executable, "-m", "pytest_gpudebug", "doctor"]


def test_it_names_versions_modes_and_idle_variables_and_no_secret(project):
    given = {"TORCH_WARN_ALWAYS": "1", "TORCH_LOGS": "dynamo,structured", "OMP_NUM_THREADS": "1"}
    given["CUDA_LAUNCH_BLOKING"] = "1"
    run = project.shell(DOCTOR, **given, TORCH_HUB_TOKEN="hunter2", CXX="no-such-compiler")
    assert run.status == 0
    assert f" {torch.__version__}\n" in run.output
    run.lines.fnmatch_lines(
        [
            "  no-such-compiler * not found",
            "  auto * yes, but Inductor has no C++ compiler*",
            "  nan * yes",
            "  distributed * yes",
            "  OMP_NUM_THREADS  1",
            "  TORCH_WARN_ALWAYS * does nothing. Use *torch.set_warn_always*",
            "  TORCH_LOGS * Use TORCH_TRACE=DIR",
            "  CUDA_LAUNCH_BLOKING * slip for CUDA_LAUNCH_BLOCKING",
        ]
    )
    assert "hunter2" not in run.output


def test_it_survives_a_torch_that_crashes_on_import(project):
    project.write("torch/__init__.py", "import os, sys\nprint('libcudart is missing', flush=True)\nos.abort()")
    run = project.shell(DOCTOR)
    run.lines.fnmatch_lines(["  torch * cannot be loaded: libcudart is missing", "  nan * no: it needs torch"])


def test_it_survives_a_torch_that_exits_quietly_on_import(project):
    project.write("torch/__init__.py", "raise SystemExit")
    project.shell(DOCTOR).lines.fnmatch_lines(["  torch * cannot be loaded: exit status 0"])


@pytest.mark.parametrize(
    ("setting", "message"),
    [
        ("env={'TORCH_WARN_ALWAYS': 1}", "env sets TORCH_WARN_ALWAYS, which does nothing. Use the setting warn_always"),
        ("inductor={'max_autotune': 'false'}", "max_autotune takes True or False"),
        ("seed=-1", "seed must be a whole number, 0 or more, not -1"),
        ("sync_debug='loud'", "sync_debug must be one of warn, error, not 'loud'"),
        ("inductor={'no_such': 1}", "the gpudebug mode switches cannot be switched on: *no_such"),
    ],
)
def test_a_setting_that_would_do_nothing_is_refused(project, setting, message):
    project.write("test_a.py", f"import pytest\n@pytest.mark.gpudebug({setting})\ndef test_a(): pass")
    run = project.run()
    assert run.status != 0
    run.lines.fnmatch_lines([f"*{message}*"])


def test_torchs_python_source_reads_none_of_the_idle_names():
    names = b"|".join(name.encode() for name in variables._NOT_READ)
    read = re.compile(rb"""["'](%b|TORCHINDUCTOR_NAN_ASSERTS)["']""" % names)
    found = {name for file in Path(torch.__file__).parent.rglob("*.py") for name in read.findall(file.read_bytes())}
    assert found == {b"TORCHINDUCTOR_NAN_ASSERTS"}

"""The strongest sandbox that works is selected, and each kind diagnoses a compiler fault alike."""

import os
import re
import shutil
import sys
from pathlib import Path

import pytest

from pytest_gpudebug.execution.sandboxes import selection, syscall_filter
from pytest_gpudebug.execution.sandboxes.spec import SandboxSettings

# Makes system calls fail with EPERM, as Docker's default profile does for `unshare`, and then runs a command.
DENY_SYSCALLS = """
    import ctypes, os, struct, sys
    instructions = [(0x20, 0, 0, 0)]
    for number in map(int, sys.argv[1].split()):
        instructions += [(0x15, 0, 1, number), (0x06, 0, 0, 0x50001)]
    instructions.append((0x06, 0, 0, 0x7FFF0000))
    code = ctypes.create_string_buffer(b"".join(struct.pack("HBBI", *fields) for fields in instructions))
    libc, program = ctypes.CDLL(None), struct.pack("HP", len(instructions), ctypes.addressof(code))
    assert libc.prctl(38, *map(ctypes.c_long, (1, 0, 0, 0))) == libc.prctl(22, ctypes.c_long(2), program) == 0
    os.execv(sys.executable, [sys.executable, *sys.argv[2:]])
"""
UNSHARE, SECCOMP = {"x86_64": (272, 317), "aarch64": (97, 277)}[os.uname().machine]
LANDLOCK = 444
WRITER = """
    import os, socket
    def test_a():
        open("log", "a").write("x")
        os.rename("tree", "moved")
        os.rename("moved", "tree")
        with socket.create_server(("127.0.0.1", 0)) as server:
            socket.create_connection(server.getsockname()).close()
        assert 1 == 2
"""


@pytest.fixture
def project(project):
    return project.disable_other_plugins()


def run_without_syscalls(project, numbers, *args):
    project.write("deny.py", DENY_SYSCALLS)
    project.write("test_a.py", WRITER)
    project.write("tree/file", "")
    return project.shell([sys.executable, "deny.py", " ".join(map(str, numbers)), "-m", *args])


@pytest.mark.parametrize(
    ("sandbox", "denied_syscalls"),
    [
        ("namespaces", []),
        ("namespaces", [SECCOMP]),
        ("landlock", [UNSHARE]),
        ("landlock", [UNSHARE, SECCOMP]),
        ("copy", [UNSHARE, LANDLOCK]),
    ],
    indirect=["sandbox"],
)
def test_the_strongest_sandbox_that_works_is_selected(project, sandbox, denied_syscalls):
    run = run_without_syscalls(project, denied_syscalls, "pytest", "--gpudebug=auto")
    assert (run.record["run"]["sandbox"], run["test_a"]["cause"], project.read("log")) == (sandbox, "not_compiler", "x")


def test_a_plugin_that_does_without_its_child_process_prevents_no_diagnosis(project):
    project.write(
        "pytest_commit_info.py",
        """
        import contextlib, subprocess
        def pytest_configure():
            with contextlib.suppress(Exception):
                subprocess.run(f"echo x >> {__file__}.log", shell=True)
        """,
    )
    project.write("test_a.py", "def test_a(): assert 0")
    run = project.run("--gpudebug=auto", "--gpudebug-sandbox=copy", "-p", "pytest_commit_info")
    assert (run["test_a"]["cause"], project.read("pytest_commit_info.py.log")) == ("not_compiler", "x\n")


def test_a_requested_sandbox_that_does_not_work_runs_no_trial(project):
    run = run_without_syscalls(project, [UNSHARE], "pytest", "--gpudebug=auto", "--gpudebug-sandbox=namespaces")
    assert (run["test_a"]["cause"], project.read("log")) == ("inconclusive", "x")
    assert "unshare: Operation not permitted" in run["test_a"]["summary"]


@pytest.mark.skipif(os.getuid() != 0 or not shutil.which("setpriv"), reason="other users always get a user namespace")
@pytest.mark.parametrize("sandbox", ["namespaces"], indirect=True)
def test_a_user_namespace_serves_without_privileges(project, sandbox):
    project.write("test_a.py", WRITER)
    project.write("tree/file", "")
    run = project.shell("setpriv --bounding-set=-sys_admin python -m pytest --gpudebug=auto")
    assert (run.record["run"]["sandbox"], run["test_a"]["cause"], project.read("log")) == (sandbox, "not_compiler", "x")


@pytest.mark.parametrize("sandbox", ["landlock"], indirect=True)
@pytest.mark.parametrize(
    ("failing_kinds", "expected"), [(["namespaces"], "landlock"), (["namespaces", "none"], "namespaces")]
)
def test_a_sandbox_is_passed_over_only_if_cuda_works_outside_it(tmp_path, sandbox, failing_kinds, expected):
    def run_command(job_directory, args):
        return "CUDA does not work" if "cuda" in args and set(args) & set(failing_kinds) else None

    selected = selection.select_sandbox(SandboxSettings(), tmp_path, [str(tmp_path)], run_command, checks_cuda=True)
    assert (selected.spec.kind, bool(selected.errors)) == (expected, expected != "namespaces")


@pytest.mark.parametrize(
    ("option", "message"),
    [
        ("--gpudebug-sandbox=docker", "takes one of auto, namespaces, *'docker'"),
        ("--gpudebug-allow=disk", "takes *'disk'"),
    ],
)
def test_an_unknown_value_is_a_usage_error(project, option, message):
    project.run(option).lines.fnmatch_lines([f"ERROR: {option.partition('=')[0]} {message}"])


@pytest.mark.parametrize(
    ("machine", "header"), [("x86_64", "x86_64-linux-gnu/asm/unistd_64.h"), ("aarch64", "asm-generic/unistd.h")]
)
def test_the_system_call_numbers_are_the_kernels(machine, header):
    if not (path := Path("/usr/include", header)).exists():
        pytest.skip(f"needs {path}")
    numbers = {
        name: int(number) for name, number in re.findall(r"#define __NR(?:3264)?_(\w+)\s+(\d+)", path.read_text())
    }
    ours = {name: getattr(syscall, machine) for name, syscall in syscall_filter.SYSCALLS.items()}
    ours = {name: number for name, number in ours.items() if number is not None and number <= numbers["openat2"]}
    assert len(ours) > 20
    assert ours == {name: numbers[name] for name in ours}


def test_the_warm_process_is_no_child_of_the_tests(project, workers):
    project.write(
        "test_a.py",
        """
        import os, psutil, pytest, torch
        def test_no_child():
            assert psutil.Process().children(recursive=True) == []
            with pytest.raises(ChildProcessError):
                os.waitpid(-1, os.WNOHANG)
        def test_loader_leaves_no_worker():
            data = torch.arange(8.0)
            loader = torch.utils.data.DataLoader(data, batch_size=4, num_workers=1, multiprocessing_context="fork")
            assert sum(batch.sum() for batch in loader) == 28
            assert psutil.Process().children(recursive=True) == []
        """,
    )
    assert project.run("--gpudebug=auto", *workers).outcomes == {"passed": 2}
    assert project.survivors() == []


@pytest.mark.parametrize("sandbox", ["landlock", "copy"], indirect=True)
def test_a_miscompile_keeps_its_op_and_line_in_the_private_copy(project, sandbox):
    project.write(
        "test_a.py",
        """
        import torch
        from torch._inductor import lowering
        lowering.lowerings[torch.ops.aten.log1p.default] = lowering.lowerings[torch.ops.aten.log.default]
        def compute(x):
            y = x.sin() + 2
            return torch.log1p(y)  # fault
        def test_a():
            torch.save(x := torch.ones(4), "input.pt")
            torch.testing.assert_close(torch.compile(compute)(x), compute(x))
        """,
    )
    entry = project.run("--gpudebug=auto", f"--gpudebug-sandbox={sandbox}")["test_a"]
    culprit = [entry["culprit"][key] for key in ("op", "file", "line")]
    assert (entry["cause"], culprit) == ("inductor", ["aten.log1p", "test_a.py", project.line("test_a.py", "fault")])


@pytest.mark.gpu
def test_cuda_works_in_each_sandbox(project, sandbox):
    project.write(
        "test_a.py",
        """
        import torch
        def test_a():
            open("log", "a").write("x")
            x = torch.ones(3).pin_memory().cuda()
            assert torch.compile(torch.sin)(x).sum().item() == 0
        """,
    )
    run = project.run("--gpudebug=auto", f"--gpudebug-sandbox={sandbox}")
    assert (run.record["run"]["sandbox"], run["test_a"]["cause"], project.read("log")) == (sandbox, "not_compiler", "x")

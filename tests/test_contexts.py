"""Dead contexts and the sanitizer, with a real device's recorded errors and log. test_faults_gpu uses the device."""

import ctypes
import re
import sys
import sysconfig
from pathlib import Path

import pytest

from pytest_gpudebug.diagnosis import kernels
from pytest_gpudebug.stacks.cuda import errors, sanitizer

RECORDED = Path(__file__).parent / "recorded"
DEVICE = f"""
    import json, os, torch
    ERRORS = json.load(open({str(RECORDED / "faults.json")!r}))
    faults = []
    def synchronize(device=None):
        if faults:
            raise RuntimeError(ERRORS[faults[0]]["message"])
    torch.cuda.is_initialized, torch.cuda.synchronize = lambda: True, synchronize
    torch.cuda.empty_cache = lambda: None
    library = torch.library.Library("sim", "DEF")
    library.define("lookup(Tensor x, int index) -> Tensor")
    def lookup(x, index):
        if index >= len(x):
            faults.append("device_assert")
            os.write(2, ERRORS["device_assert"]["stderr"].encode())
        return x.clone()
    library.impl("lookup", lookup, "CPU")
"""
SUITE = """
    import os, pytest, torch
    from conftest import faults
    def note(name):
        if "GPUDEBUG_CACHE" not in os.environ:
            print(name, file=open("ran", "a"), flush=True)
    @pytest.fixture(scope="module", autouse=True)
    def shared():
        yield
        note("down")
    def test_raises_later():
        y = torch.ops.sim.lookup(torch.ones(2), 9)  # lookup
        z = y + 1
        torch.cuda.synchronize()
    def test_healthy(): torch.cuda.synchronize(); note("healthy")
    def test_sees_no_error():
        x = torch.ones(2)
        faults.append("illegal_access")  # extension
        x + 1
    @pytest.mark.xfail
    def test_expected(): faults.append("misaligned")
    @pytest.fixture
    def mocked(monkeypatch):
        def fail(): raise RuntimeError("CUDA error: an illegal memory access was encountered")
        monkeypatch.setattr(torch.cuda, "synchronize", fail)
    def test_mocks_an_error(mocked): pass
    def test_last(): torch.cuda.synchronize(); note("last")
"""
# It runs the program, and leaves a recorded log if the test asks for one.
TOOL = f"""#!{sys.executable}
import os, subprocess, sys
start = next(n for n in range(1, len(sys.argv), 2) if not sys.argv[n].startswith("--"))
options = dict(zip(sys.argv[1:start:2], sys.argv[2:start:2]))
open(options["--log-file"], "w").write("========= COMPUTE-SANITIZER\\n========= ERROR SUMMARY: 0 errors\\n")
os.environ.update(TOOL=options["--tool"], LOG=options["--log-file"])
subprocess.call(sys.argv[start:])
"""
LEAVES_A_LOG = f"""
    def overrun():
        if os.environ.get("TOOL") == "memcheck":
            assert os.environ["PYTORCH_NO_CUDA_MEMORY_CACHING"] == "1"
            open(os.environ["LOG"], "w").write(open({str(RECORDED / "memcheck.txt")!r}).read())
"""


def install_tool(project):
    project.write("cuda/bin/compute-sanitizer", TOOL)
    (project.path / "cuda/bin/compute-sanitizer").chmod(0o755)
    project.environ["CUDA_HOME"] = str(project.path / "cuda")
    project.write("memcheck.py", "\n".join(f"line{n} = 0" for n in range(1, 9)))


without_the_real_tool = pytest.mark.skipif(sanitizer.find() is not None, reason="the real tool would be found first")


@pytest.fixture(scope="module")
def poisoned(new_project, workers):
    project = new_project()
    project.write("conftest.py", DEVICE)
    project.write("test_a.py", SUITE)
    return project, project.run("--gpudebug=auto", *workers)


def test_a_dead_context_fails_the_test_that_killed_it_and_no_other(poisoned):
    project, run = poisoned
    assert run.outcomes == {"failed": 2, "passed": 3, "xfailed": 1}
    assert run.failed == {"test_raises_later", "test_sees_no_error"}
    assert project.read("ran").split() == ["down", "healthy", "down", "down", "last", "down"]
    assert "saw no error, but a kernel that it launched has faulted" in run.output


def test_the_op_and_line_that_launched_the_kernel_are_named(poisoned):
    project, run = poisoned
    entry = run["test_raises_later"]
    assert (entry["symptom"], entry["cause"], entry["culprit"]["op"]) == ("device_fault", "kernel", "sim.lookup")
    assert entry["culprit"]["line"] == project.line("test_a.py", "lookup")
    assert entry["notes"][0].startswith("the error was raised later, at ")
    assert entry["notes"][-1].startswith("/pytorch/aten/src/ATen/native/cuda/IndexKernel.cu:111")


def test_a_kernel_launched_outside_torch_is_not_blamed_on_the_next_op(poisoned):
    project, run = poisoned
    culprit = run["test_sees_no_error"]["culprit"]
    assert (culprit["op"], culprit["line"]) == (None, project.line("test_a.py", "extension"))


def test_under_pytest_main_the_rest_run_in_clean_processes(project):
    project.write("conftest.py", DEVICE)
    project.write("test_a.py", SUITE)
    project.write("run.py", "import pytest\npytest.main(['--gpudebug=auto', '--gpudebug-budget=0.01'])")
    assert project.shell([sys.executable, "run.py"]).outcomes == {"failed": 2, "passed": 3, "xfailed": 1}


@without_the_real_tool
def test_auto_runs_memcheck_for_an_illegal_access(project):
    install_tool(project)
    body = """
    def test_a():
        overrun()
        raise RuntimeError("CUDA error: an illegal memory access was encountered")
    """
    project.write("test_a.py", f"\n    import os{LEAVES_A_LOG}{body}")
    entry = project.run("--gpudebug=auto")["test_a"]
    assert (entry["cause"], entry["culprit"]["op"], entry["culprit"]["line"]) == ("kernel", "overrun", 5)


@without_the_real_tool
def test_sanitize_fails_a_passing_test_with_kernel_line_and_access(project, workers):
    install_tool(project)
    body = """
    def test_overruns(): overrun()
    def test_clean(): print(os.environ["TOOL"], file=open("tools", "a"))
    def test_crashes(): os.abort()
    """
    project.write("test_a.py", f"\n    import os{LEAVES_A_LOG}{body}")
    run = project.run("--gpudebug=auto", "--gpudebug-set=tools=Racecheck, memcheck", "-k", "not crashes", *workers)
    assert (run.failed, project.read("tools").split()) == ({"test_overruns"}, ["memcheck", "racecheck"])
    entry = run["test_overruns"]
    assert entry["summary"] == "memcheck: Invalid __global__ write of size 4 bytes in overrun at memcheck.py:5"
    assert "1 bytes after the nearest allocation" in entry["notes"][0]
    assert (entry["notes"][1], entry["trials"]) == ("launched at memcheck.py:8", [])
    assert "ERROR SUMMARY" in run.evidence("test_overruns", "memcheck.txt").read_text()
    assert project.run("--gpudebug=sanitize", "-k", "crashes")["test_crashes"]["failure"] == "SIGABRT"


@without_the_real_tool
def test_sanitize_without_its_tool_is_refused_and_a_skip_stays_a_skip(project):
    project.write(
        "test_a.py",
        """
        import pytest
        pytestmark = pytest.mark.gpudebug("sanitize")
        def test_a(): pass
        @pytest.mark.skip
        def test_b(): pass
        """,
    )
    for run, status in ((project.run("--gpudebug=sanitize"), 4), (marked := project.run(), 1)):
        assert (run.status, "compute-sanitizer is not on PATH" in run.output) == (status, True)
    assert marked.outcomes == {"errors": 1, "skipped": 1}


@pytest.mark.parametrize(
    ("log", "expected"),
    [
        (
            "Error: Race reported between Write access at void scan<(int)64>(float *, int)+0x1a0 in /k/scan.cu:31\n"
            "    and Read access at void scan<(int)64>(float *, int)+0x130 in /k/scan.cu:35 [512 hazards]",
            ("Race on shared memory between a write and a read", True, "scan", ("/k/scan.cu", 31)),
        ),
        (
            "WARN: Race reported between Read access at 0x00000170 in ./a.cu:4:ns::swap(int*, int*)",
            ("Race on shared memory between a read and a read", False, "ns::swap", ("./a.cu", 4)),
        ),
        (
            "Uninitialized __global__ memory read of size 2 bytes\n    at 0x150 in void fold<int=256>(int const *)",
            ("Uninitialized __global__ memory read of size 2 bytes", True, "fold", None),
        ),
        (
            "Barrier error detected. Invalid arguments.\n"
            "    at __syncwarp(unsigned int)+0xe0 in sm_30_intrinsics.hpp:110\n"
            "        Device Frame: tile(float *)+0xb0 in /my work/tile.cu:12",
            ("Barrier error detected. Invalid arguments", True, "tile", ("/my work/tile.cu", 12)),
        ),
        (
            "Host API memory access error at host access to 0x7f00 of size 400 bytes",
            ("Host API memory access error of size 400 bytes", True, None, None),
        ),
        (
            "Host API uninitialized memory access\n    Uninitialized access at 0x7f00 on access by cudaMemcpy source",
            ("Host API uninitialized memory access", True, None, None),
        ),
    ],
)
def test_each_tools_report_is_read(log, expected):
    [report] = sanitizer.parse("".join(f"========= {line}\r\n" for line in log.splitlines()))
    assert (report.access, report.is_error, report.kernel, report.place) == expected


def test_what_is_no_fault_of_a_kernel_is_no_finding():
    log = """\
========= COMPUTE-SANITIZER
========= Program hit cudaErrorInvalidValue (error 1) due to "invalid argument" on CUDA API call to cudaMemset.
=========     Saved host backtrace up to driver entry point at error
========= Error: process didn't terminate successfully
=========     The application may have hit an error when dereferencing Unified Memory from the host.
========= Error: Target application terminated before first instrumented API call
"""
    assert kernels.from_sanitizer({"memcheck": log}, "/a/test_a.py", "/a") is None
    [report] = sanitizer.parse((RECORDED / "memcheck.txt").read_text())
    assert report.count == 2


@pytest.mark.parametrize(
    ("line", "is_trouble"),
    [
        ("Confidential compute mode detected. compute-sanitizer will be disabled.", True),
        ("Error: Something that no release has said yet\n========= ERROR SUMMARY: 1 error", True),
        ("Variable environment CUDA_COREDUMP_FILE is not supported by compute-sanitizer, clearing it before", False),
        ("ERROR SUMMARY: 0 errors", False),
    ],
)
def test_a_tool_that_has_not_checked_is_told_from_one_that_found_nothing(line, is_trouble):
    assert bool(sanitizer.trouble(f"========= COMPUTE-SANITIZER\n========= {line}\n")) is is_trouble


@without_the_real_tool
def test_a_test_that_does_not_end_under_a_later_tool_has_not_passed(project):
    install_tool(project)
    project.write("test_a.py", "import os\ndef test_a(): os.environ['TOOL'] == 'memcheck' or os.abort()")
    run = project.run("--gpudebug-set=tools=memcheck,racecheck")
    assert "under racecheck, the test crashed or ran out of time" in run["test_a"]["failure"]


@without_the_real_tool
def test_sanitize_reports_a_test_whose_body_did_not_run_under_a_tool(project):
    install_tool(project)
    project.write(
        "test_a.py",
        """
        import os, pytest
        TOOL = os.environ.get("TOOL")
        @pytest.fixture
        def broken_setup(request): assert TOOL != request.param
        @pytest.mark.parametrize("broken_setup", ["memcheck", "racecheck"], indirect=True)
        def test_setup(broken_setup): pass
        def test_skipped_later(): TOOL == "memcheck" or pytest.skip()
        def test_no_log(): os.remove(os.environ["LOG"])
        def test_checked(): assert 0
        """,
    )
    run = project.run("--gpudebug-set=tools=memcheck,racecheck", "--disable-plugin-autoload", "-pgpudebug")
    expected_notes = {
        "test_setup[memcheck]": "memcheck did not run the test: its set-up did not complete",
        "test_setup[racecheck]": "under racecheck, the test's set-up did not complete",
        "test_skipped_later": "under racecheck, the test's outcome was 'skipped'",
        "test_no_log": "memcheck did not work: it wrote no log",
        "test_checked": "memcheck, racecheck found nothing",
    }
    assert {name: run[name]["notes"][0] for name in run.failed} == expected_notes
    assert run.outcomes == {"failed": 4, "errors": 1}


@without_the_real_tool
def test_sanitize_reports_an_error_if_the_tool_cannot_start_the_process(project):
    install_tool(project)
    # Compute Sanitizer 2026.1 writes this line when it cannot start its target.
    message = "Error: process didn't terminate successfully"
    exit_early = f'open(options["--log-file"], "a").write("========= {message}\\n"); sys.exit(255)'
    project.write("cuda/bin/compute-sanitizer", TOOL.replace("subprocess.call(sys.argv[start:])", exit_early))
    project.write("test_a.py", "def test_a(): pass")
    run = project.run("--gpudebug=sanitize", "-pno:asyncio")
    assert run["test_a"]["outcome"] == "error"
    assert run["test_a"]["failure"] == f"SanitizerError: memcheck did not run the test: {message}"
    assert "found nothing" not in run.output


def test_sticky_errors_are_those_of_the_cuda_headers():
    libraries = sorted(Path(sysconfig.get_path("purelib")).glob("nvidia/*/lib/libcudart.so.*"))
    if not libraries:
        pytest.skip("needs NVIDIA's CUDA runtime wheel")
    get_error_string = ctypes.CDLL(str(libraries[-1])).cudaGetErrorString
    get_error_string.restype = ctypes.c_char_p
    headers = "".join(
        (libraries[-1].parents[1] / "include" / name).read_text() for name in ("driver_types.h", "cuda.h")
    )
    entries = re.findall(r"/\*\*((?:(?!\*/).)*)\*/\s*(cudaError\w+|CUDA_ERROR_\w+)\s*=\s*(\d+)", headers, re.DOTALL)
    sticky_codes = {code for comment, _, code in entries if "relaunched" in comment}
    assert {"700", "710", "719"} <= sticky_codes
    # The headers do not say what follows an earlier launch's failure, or an uncorrectable ECC or NVLink error.
    sticky_codes |= {code for _, name, code in entries if name.endswith(("PriorLaunchFailure", "Uncorrectable"))}
    expected = {
        message: code in sticky_codes
        for _, name, code in entries
        for message in (name, f"CUDA error: {get_error_string(int(code)).decode()}")
    }
    assert [message for message, is_sticky in expected.items() if errors.kills_context(message) != is_sticky] == []


def test_the_stream_sanitizer_leaves_compiling_on(project):
    project.write(
        "test_a.py",
        """
        import types, torch
        from pytest_gpudebug.stacks.torch import state
        state.has_cuda = lambda: True
        asked = []
        torch.cuda.current_stream = lambda: asked.append(1) or types.SimpleNamespace(cuda_stream=0)
        def test_a():
            graphs = []
            x = torch.compile(lambda x: x + 1, backend=lambda graph, _: graphs.append(1) or graph)(torch.ones(2))
            assert torch.cond(x.sum() > 0, torch.neg, torch.sin, (x,)).tolist() == [-2, -2]
            assert graphs and asked
        """,
    )
    assert project.run("--gpudebug-set=tools=streams").outcomes == {"passed": 1}


def test_a_kernel_that_does_not_end_is_told_from_many_that_do(project):
    project.write(
        "test_a.py",
        """
        import functools, os, time, torch
        torch.cuda.is_initialized, torch.cuda.synchronize = lambda: True, lambda: None
        torch.cuda.empty_cache = lambda: None
        BLOCKS = "CUDA_LAUNCH_BLOCKING" in os.environ
        class Result: item = functools.partial(time.sleep, 600)
        def test_stuck():
            time.sleep(600 * BLOCKS)  # launches
            Result.item()
        def test_busy():
            for _ in range(10_000): time.sleep(0.01 * BLOCKS)
            Result.item()
        """,
    )
    run = project.run("--gpudebug=auto", "--gpudebug-timeout=1")
    assert (run["test_stuck"]["cause"], run["test_busy"]["cause"]) == ("kernel", "not_compiler")
    assert run["test_stuck"]["culprit"]["line"] == project.line("test_a.py", "launches")

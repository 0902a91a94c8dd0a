"""The mode `cute`, and CuTe DSL's failures under `auto`, on the real compiler. Only the last tests launch a kernel."""

import json
import subprocess

import pytest

from pytest_gpudebug.diagnosis import kernels
from pytest_gpudebug.failures import Failure
from pytest_gpudebug.packages import is_installed
from pytest_gpudebug.stacks.cuda import sanitizer

pytestmark = pytest.mark.skipif(not is_installed("cutlass.cute"), reason="needs the extra cute")

KERNELS = """
    import cutlass, cutlass.cute as cute
    from cutlass.cute.runtime import make_fake_compact_tensor, make_fake_stream
    from cutlass.experimental import primitives as prims
    TIGHT = "--ptxas-options '--maxrregcount=32 --override-directive-values'"
    def build(kernel, *args, threads=64, **options):
        x = make_fake_compact_tensor(cutlass.Float32, (4096,))
        return cute.compile(launch, kernel, threads, x, make_fake_stream(), **options)
    @cute.jit
    def launch(kernel: cutlass.Constexpr, threads: cutlass.Constexpr, x: cute.Tensor, stream):
        kernel(x).launch(grid=(1, 1, 1), block=(threads, 1, 1), stream=stream)
    @cute.kernel
    def double(x: cute.Tensor):  # double
        i, _, _ = cute.arch.thread_idx()
        x[i] = x[i] * 2.0  # doubles
    def barrier(count):
        gate = cutlass.Array(cutlass.Int64, 1, space=cutlass.AddressSpace.smem, alignment=8)
        start(gate, count)
        prims.fence_mbarrier_init()
        prims.barrier_cta_sync(0)
        return gate
    @cute.jit
    def start(gate, count: cutlass.Constexpr):
        if prims.elect_sync():
            prims.mbarrier_init(gate, count)  # counts
    @cute.kernel
    def crowd(x: cute.Tensor):
        gate = barrier(1)
        prims.mbarrier_arrive(gate)  # arrives
        prims.mbarrier_try_wait_parity(gate, 0, time_limit=1000)
    @cute.kernel
    def lonely(x: cute.Tensor):
        gate = barrier(2)
        if prims.elect_sync():
            prims.mbarrier_arrive(gate)
        prims.mbarrier_try_wait_parity(gate, 0, time_limit=1000)
    @cute.kernel
    def hoard(x: cute.Tensor):
        i, _, _ = cute.arch.thread_idx()
        held = [x[i + 7 * k] for k in range(60)]  # holds
        cute.arch.sync_threads()
        for k in cutlass.range_constexpr(60):
            x[i + 5 * k] = held[59 - k] * held[k]
    @cute.kernel
    def lookup(x: cute.Tensor):  # loops
        i, _, _ = cute.arch.thread_idx()
        table = cute.make_rmem_tensor(256, cutlass.Float32)  # table
        for k in cutlass.range(256, prefetch_stages=2):
            table[k] = x[i + k]
        x[i] = table[cutlass.Int32(x[i])]
    @cute.kernel
    def dynamic(x: cute.Tensor):
        i, _, _ = cute.arch.thread_idx()
        for _ in cutlass.range_constexpr(i):  # not constant
            x[i] = 1.0
    @cute.kernel
    def misindexed(x: cute.Tensor):
        i, _, _ = cute.arch.thread_idx()
        x[i, 2] = 1.0  # two indices
    @cute.kernel
    def mistyped(x: cute.Tensor):
        i, _, _ = cute.arch.thread_idx()
        if i < 3:
            x[i] = {}["scale"]  # key
    @cute.kernel
    def returns(x: cute.Tensor):
        if x[0] > 0:
            return  # early return
    @cute.kernel
    def breaks(x: cute.Tensor):
        for i in range(cutlass.Int32(x[0])):
            break  # early break
    @cute.jit
    def check(x: cute.Tensor):
        if x[0] > 0:
            raise ValueError  # early raise
    @cute.kernel
    def raises(x: cute.Tensor):
        check(x)
    @cute.kernel
    def declares(x: cute.Tensor):
        global TIGHT  # global statement
    class Two:
        @cute.jit
        def __call__(self, x: cute.Tensor, stream):
            self.second.set_name_prefix("mine", remove_cutlass_symbol=True, keep_mangled_name=False)
            double(x).launch(grid=(1, 1, 1), block=(32, 1, 1), stream=stream)
            self.second(x).launch(grid=(1, 1, 1), block=(32, 1, 1), stream=stream)
        @cute.kernel
        def second(self, x: cute.Tensor):  # second
            x[0] = 1.0  # stores
    @cute.jit
    def add(a: cutlass.Int32, b: cutlass.Int32):
        cute.printf("sum=%d", a + b)
"""
MARKED = """
    import logging, os, subprocess, sys, pytest, cutlass, cutlass.cute as cute
    from cutlass._mlir_helpers.op import get_verify_trace
    from kernels import *
    mark = pytest.mark.gpudebug
    def state():
        dsl, log = cutlass.cutlass_dsl.CuTeDSL(), logging.getLogger("CUTE_DSL")
        ours = [name for name in os.environ if name.startswith("CUTE_") and "CACHE_DIR" not in name]
        return dsl.envar, dsl.envar.debug, id(dsl.jit_cache), get_verify_trace(), ours, log.level, log.propagate
    BEFORE = state()
    def test_fills_the_caches(): add(1, 2)
    @pytest.mark.filterwarnings("error")
    def test_hit(cute_debug):
        for _ in range(3): add(1, 2)
        assert [build.function for build in cute_debug.builds] == ["add"]
    @mark("cute", log_level=" Info ", arch="SM_90a")
    def test_files():
        build(double)
        build(double, options="--opt-level 1")
    @mark("cute")
    def test_error(): build(crowd)
    def test_nothing_leaks():
        assert build(crowd).__ptx__ is None
        assert state() == BEFORE
    @mark(keep="none")
    def test_warning(): build(lonely, threads=32)
    @mark(fail_on_warnings=True, keep=[])
    def test_fatal_warning(): build(lonely, threads=32)
    @mark(keep="ptx")
    def test_remarks(): build(lookup)
    @mark(max_spill_bytes=0, keep="ptx")
    def test_spill(): build(hoard, threads=1024, options=TIGHT)
    @mark(max_spill_bytes="1KiB", max_registers=32, keep="ptx")
    def test_within_limits(): build(hoard, threads=1024, options=TIGHT)
    @mark(max_registers=2, keep="ptx")
    def test_registers(): build(double)
    @mark(max_registers=64)
    def test_limit_on_nothing(): pass
    @mark(keep="ptx")
    def test_names():
        cute.compile(Two(), make_fake_compact_tensor(cutlass.Float32, (64,)), make_fake_stream())
    @pytest.mark.parametrize("kernel", [dynamic, misindexed, mistyped, returns, breaks, raises, declares])
    def test_tracing(kernel, cute_debug): build(kernel)
    @mark(keep="ptx")
    def test_child():
        subprocess.run([sys.executable, "-c", "import kernels; kernels.build(kernels.double)"], check=True)
    @mark(lineinfo=True)
    def test_variables_win(monkeypatch, tmp_path):
        for name, value in {"LINEINFO": "0", "KEEP": "ptx", "DUMP_DIR": str(tmp_path)}.items():
            monkeypatch.setenv(f"CUTE_DSL_{name}", value)
        assert ".loc" not in build(double).__ptx__
        assert [path.suffix for path in tmp_path.iterdir()] == [".ptx"]
    @pytest.fixture
    def builds_last():
        yield
        build(lookup)
    @mark(max_registers=16, keep="ptx")
    def test_over_in_teardown(builds_last): build(double)
    @cute.jit
    def two(x: cute.Tensor, stream):
        double(x).launch(grid=(1, 1, 1), block=(32, 1, 1), stream=stream)
        lonely(x).launch(grid=(1, 1, 1), block=(32, 1, 1), stream=stream)
    @mark(keep="ir")
    def test_own_files_and_two_kernels(cute_debug, monkeypatch, tmp_path):
        monkeypatch.setenv("CUTE_DSL_ARCH", "sm_90a")
        x = make_fake_compact_tensor(cutlass.Float32, (64,))
        cute.compile(two, x, make_fake_stream(), options="--keep-cubin")
        assert [each.kernel for each in cute_debug.diagnostics] == ["lonely"]
        [own] = [name for name in os.listdir() if name.endswith(".sm_90a.cubin")]
        os.remove(own)
    @mark(arch="sm_99")
    def test_bad_arch(): pass
    @mark(compiler_opt="warnings{bogus}")
    def test_bad_options(): pass
    def test_nothing_is_left(): assert state() == BEFORE
"""
UNMARKED = """
    import ctypes, time, pytest
    from kernels import *
    def test_hidden_error():
        build(crowd)
        assert 1 == 2
    def test_hangs_after_a_warning():
        build(lonely, threads=32)
        time.sleep(60)
    def test_tracing(): build(dynamic)
    def test_verifier(): build(misindexed)
    def test_unrelated(): assert 1 == 2
    def test_passes(): build(crowd)
    def test_prints():
        add(3, 4)
        assert 1 == 2
"""
# A driver with a context that a test can kill or keep busy.
DRIVER = """
    #include <unistd.h>
    extern "C" {
    int fault = 0;
    int cuInit(int) { return 0; }
    int cuCtxGetCurrent(void **context) { *context = &fault; return 0; }
    int cuCtxSynchronize() { while (fault < 0) pause(); return fault; }
    int cuGetErrorString(int, const char **text) { *text = "an illegal memory access was encountered"; return 0; }
    }
"""
LAUNCHES = """
    import pytest, torch, cutlass, cutlass.cute as cute
    from cutlass.cute.runtime import from_dlpack
    @cute.kernel
    def fill(x: cute.Tensor, offset: cutlass.Int64):
        i, _, _ = cute.arch.thread_idx()
        if i == 0:
            cute.printf("offset=%lld", offset)
        (x.iterator + offset + i)[0] = 2.0  # stores
    @cute.kernel
    def spin(x: cute.Tensor):
        while cute.arch.atomic_add(x.iterator, cutlass.Float32(0)) == 0:
            pass
    @cute.jit
    def run_fill(x: cute.Tensor, offset: cutlass.Int64): fill(x, offset).launch(grid=(1, 1, 1), block=(32, 1, 1))
    @cute.jit
    def run_spin(x: cute.Tensor): spin(x).launch(grid=(1, 1, 1), block=(1, 1, 1))
    def test_launch(cute_debug):
        x = torch.zeros(32, device="cuda")
        run_fill(from_dlpack(x), 0)
        assert x.sum().item() == 64
    def test_overrun(): run_fill(from_dlpack(x := torch.zeros(32, device="cuda")), 2)
    @pytest.mark.gpudebug("auto", timeout=20)
    def test_hang():
        run_spin(from_dlpack(x := torch.zeros(1, device="cuda")))  # spins
        torch.cuda.synchronize()
"""


def make(project, source):
    project.write("kernels.py", KERNELS)
    project.write("test_a.py", source)
    project.environ["CUTE_DSL_CACHE_DIR"] = str(project.path / "cache")
    return project


@pytest.fixture(scope="module")
def marked(new_project):
    project = make(new_project(), MARKED)
    return project, project.run("-n1")


@pytest.fixture(scope="module")
def unmarked(new_project):
    project = make(new_project(), UNMARKED)
    return project, project.run("--gpudebug=auto", "--gpudebug-timeout=2")


def names(run, test):
    return {path.partition("/cute/")[2] for path in run[test]["artifacts"] if "/cute/" in path}


def diagnostics(entry):
    return [each for build in entry["facts"]["cute"]["builds"] for each in build["diagnostics"]]


def culprit(entry):
    return entry["cause"], *(entry["culprit"][part] for part in ("subsystem", "op", "file", "line"))


def test_only_errors_and_broken_limits_fail_and_nothing_leaks(marked):
    project, run = marked
    kernel_names = ("dynamic", "misindexed", "mistyped", "returns", "breaks", "raises", "declares")
    tracing = {f"test_tracing[{name}]" for name in kernel_names}
    limits = {"test_fatal_warning", "test_spill", "test_registers", "test_limit_on_nothing"}
    assert run.failed == {"test_error", "test_bad_options", "test_bad_arch", "test_over_in_teardown", *limits, *tracing}
    assert run.outcomes == {"passed": 12, "failed": 13, "errors": 2}
    assert "unknown selector(s): bogus" in run["test_bad_options"]["failure"]
    assert not [path.name for path in project.path.iterdir() if path.suffix in (".mlir", ".ptx", ".cubin", ".log")]


def test_each_build_has_its_own_files_and_lines(marked):
    project, run = marked
    files = {"raw.mlir", "clean.mlir", "kernels.ptx", "kernels.cubin", "kernels.sass"}
    expected = {f"{number}-launch/{name}" for number in (1, 2) for name in files}
    assert names(run, "test_files") == {*expected, "diagnostics.txt", "log.txt"}
    ptx = run.evidence("test_files", "cute/1-launch/kernels.ptx").read_text()
    assert ".target sm_90a" in ptx
    assert f"\t.loc\t1 {project.line('kernels.py', 'doubles')} " in ptx
    assert "EXIT" in run.evidence("test_files", "cute/2-launch/kernels.sass").read_text()
    levels = {line.partition(" ")[0] for line in run.evidence("test_files", "cute/log.txt").read_text().splitlines()}
    assert levels & {"INFO", "DEBUG"} == {"INFO"}


def test_a_cached_function_is_built_once_more_and_its_printf_is_kept(marked):
    _, run = marked
    assert "1-add/clean.mlir" in names(run, "test_hit")
    assert run.evidence("test_hit", "cute/output.txt").read_text().count("sum=3") == 3


def test_a_protocol_error_has_kernel_line_and_suggestion_without_colour(marked):
    project, run = marked
    entry = run["test_error"]
    assert culprit(entry) == ("cute", "nvvm", "crowd", "kernels.py", project.line("kernels.py", "arrives"))
    assert any(note.startswith("suggestion: guard this arrive") for note in entry["notes"])
    assert "\\u001b" not in json.dumps(run.record)
    assert "\x1b" not in run.evidence("test_error", "failure.txt").read_text()


def test_a_warning_in_a_helper_belongs_to_its_kernel_and_fails_only_if_asked(marked):
    project, run = marked
    line = project.line("kernels.py", "counts")
    assert [(d["severity"], d["kernel"], d["line"]) for d in diagnostics(run["test_warning"])] == [
        ("warning", "lonely", line)
    ]
    assert names(run, "test_warning") == {"diagnostics.txt"}
    assert culprit(run["test_fatal_warning"]) == ("cute", "nvvm", "lonely", "kernels.py", line)
    assert run["test_fatal_warning"]["symptom"] == "budget"


def test_local_memory_and_a_loop_that_is_not_pipelined_are_told(marked):
    project, run = marked
    found = {
        (each["severity"], each["source"], each["kernel"], each["line"]) for each in diagnostics(run["test_remarks"])
    }
    table, loops = (project.line("kernels.py", marker) for marker in ("table", "loops"))
    assert found == {("remark", "ptxas", "lookup", table), ("warning", "loop", "lookup", loops)}


def test_limits_name_the_kernel_and_line_of_a_build_without_debug_mode(marked):
    project, run = marked
    assert culprit(run["test_spill"]) == ("spill", "ptxas", "hoard", "kernels.py", project.line("kernels.py", "holds"))
    assert culprit(run["test_registers"])[::2] == ("registers", "double", project.line("kernels.py", "double"))
    [kernel] = run["test_within_limits"]["facts"]["cute"]["builds"][0]["kernels"]
    assert (kernel["registers"], kernel["spill_bytes"] > 0) == (32, True)
    assert ".loc\t" not in run.evidence("test_registers", "cute/1-launch/kernels.ptx").read_text()
    assert "checked nothing" in run["test_limit_on_nothing"]["summary"]


def test_generated_names_map_to_python_functions(marked):
    project, run = marked
    [build] = run["test_names"]["facts"]["cute"]["builds"]
    first, second = build["kernels"]
    assert (build["function"], first["function"], first["registers"] > 0) == ("Two.__call__", "double", True)
    assert (second["function"], second["symbol"], second["line"]) == (
        "Two.second",
        "mine_1",
        project.line("kernels.py", "second"),
    )


@pytest.mark.parametrize(
    ("kernel", "marker", "said"),
    [
        ("dynamic", "not constant", "suggestion: Use `range("),
        ("misindexed", "two indices", "congruent"),
        ("mistyped", "key", "KeyError"),
        ("returns", "early return", "UNSUP_EARLY_EXIT"),
        ("breaks", "early break", "UNSUP_EARLY_EXIT"),
        ("raises", "early raise", "UNSUP_EARLY_EXIT"),
        ("declares", "global statement", "UNSUP_GLOBAL"),
    ],
)
def test_an_error_while_tracing_has_kernel_and_line(marked, kernel, marker, said):
    project, run = marked
    entry = run[f"test_tracing[{kernel}]"]
    assert culprit(entry) == ("cute", "tracing", kernel, "kernels.py", project.line("kernels.py", marker))
    assert said in " ".join([entry["summary"], *entry["notes"]])


def test_files_are_kept_from_a_child_and_from_the_users_own_folder(marked):
    _, run = marked
    assert [name.partition("/")[0] for name in names(run, "test_child") if name.endswith(".ptx")] == ["child-processes"]
    assert names(run, "test_variables_win") == {"1-launch/kernels.ptx", "diagnostics.txt"}


def test_for_a_whole_run_the_users_variable_wins_and_no_nvdisasm_costs_the_sass(project):
    make(project, "def test_a():\n    import kernels\n    assert '.loc' not in kernels.build(kernels.double).__ptx__")
    project.write(
        "conftest.py",
        """
        import importlib.metadata as metadata
        real = metadata.distribution
        metadata.distribution = lambda name: real(name.replace("nvdisasm", "absent"))
        """,
    )
    run = project.run("--gpudebug-set=lineinfo=yes", CUTE_DSL_LINEINFO="0", CUDA_HOME=str(project.path))
    assert run.outcomes == {"passed": 1}
    assert {name.rpartition(".")[2] for name in names(run, "test_a")} == {"mlir", "ptx", "cubin", "txt"}
    run.lines.fnmatch_lines(["*CUTE_DSL_LINEINFO is set, and wins over lineinfo=", "*no SASS, *pip install *sass*"])


def test_a_later_test_is_still_the_first_to_import_the_dsl(project):
    source = """
        import os, sys
        def test_a(cute_debug): pass
        def test_b(): assert "cutlass" not in sys.modules and "CUTE_DSL_DEBUG" not in os.environ
        def test_c(cute_debug):
            import kernels
            assert ".loc" in kernels.build(kernels.double).__ptx__
        def test_d():
            import kernels
            assert kernels.build(kernels.crowd).__ptx__ is None
    """
    assert make(project, source).run().outcomes == {"passed": 4}


def test_auto_runs_a_failure_again_in_debug_mode_and_claims_no_more_than_it_saw(unmarked):
    project, run = unmarked
    entry = run["test_hidden_error"]
    assert run.outcomes == {"passed": 1, "failed": 6}
    assert culprit(entry) == ("inconclusive", "nvvm", "crowd", "kernels.py", project.line("kernels.py", "arrives"))
    assert any("the debug build differs from the one that failed" in note for note in entry["notes"])
    assert "1-launch/raw.mlir" in names(run, "test_hidden_error")
    assert (run["test_unrelated"]["cause"], run["test_unrelated"]["facts"]) == ("not_compiler", {})
    assert run["test_prints"]["cause"] == "inconclusive"
    assert "sum=7" in run.evidence("test_prints", "cute/output.txt").read_text()


def test_a_hang_gets_the_warnings_of_its_kernel(unmarked):
    project, run = unmarked
    entry = run["test_hangs_after_a_warning"]
    assert (entry["symptom"], entry["cause"]) == ("hang", "inconclusive")
    at = f"warning in lonely at kernels.py:{project.line('kernels.py', 'counts')}: mbarrier arrival-count mismatch"
    assert any(note.startswith(at) for note in entry["notes"])


@pytest.mark.parametrize(
    ("test", "kernel", "marker"), [("tracing", "dynamic", "not constant"), ("verifier", "misindexed", "two indices")]
)
def test_auto_confirms_the_dsls_own_error_in_two_trials(unmarked, test, kernel, marker):
    project, run = unmarked
    entry = run[f"test_{test}"]
    assert culprit(entry) == ("cute", "tracing", kernel, "kernels.py", project.line("kernels.py", marker))
    assert (len(entry["trials"]), bool(entry["confirmed"])) == (2, True)


def test_trials_leave_the_users_cache_alone(project):
    make(project, "import os, kernels\ndef test_a():\n    assert 'GPUDEBUG_CACHE' in os.environ\n    kernels.add(1, 2)")
    run = project.run("--gpudebug")
    assert run["test_a"]["trials"][0]["outcome"] == "pass"
    assert not list(project.path.glob("cache/**/*.mlir"))


@pytest.mark.parametrize(
    ("symbol", "marker", "function"),
    [("mine_1", "stores", "Two.second"), ("x_kernel_cutlass_lonely_tensorptrf32gmemo40961_0", "counts", "lonely")],
)
def test_the_sanitizers_kernel_is_the_python_function(project, symbol, marker, function):
    line = make(project, "").line("kernels.py", marker)
    log = f"========= Invalid __global__ write of size 4 bytes\n=========     at {symbol}+0xd0 in kernels.py:{line}\n"
    found = kernels.from_sanitizer({"memcheck": log}, str(project.path / "test_a.py"), str(project.path))
    assert (found.op, found.file, found.line) == (function, "kernels.py", line)


def test_the_dsls_launch_error_is_known_to_kill_the_context():
    from cutlass.base_dsl.common import DSLCudaRuntimeError

    assert Failure.from_exception(DSLCudaRuntimeError(700, b"cudaErrorIllegalAddress"), "call").may_be_late
    assert not Failure.from_exception(DSLCudaRuntimeError(35, b"cudaErrorInsufficientDriver"), "call").may_be_late


def test_a_context_that_torch_does_not_own_is_watched_too(project):
    project.write("driver.cpp", DRIVER)
    subprocess.run(
        ["g++", "-shared", "-fPIC", "-Wl,-soname,libcuda.so.1", "driver.cpp", "-o", "driver.so"],
        cwd=project.path,
        check=True,
    )
    project.write(
        "test_a.py",
        """
        import ctypes, pytest, cutlass.cute
        @pytest.fixture
        def fault(): return ctypes.c_int.in_dll(ctypes.CDLL("./driver.so"), "fault")
        def test_faults(fault):
            fault.value = 700  # faults
            print("no error yet")
        def test_healthy(fault): assert fault.value == 0
        @pytest.mark.gpudebug("isolate", "off", timeout=0.5)
        def test_never_waits(fault): fault.value = -1
        """,
    )
    run = project.run("--gpudebug", CUDA_HOME=str(project.path))
    assert (run.outcomes, run["test_never_waits"]["symptom"]) == ({"passed": 1, "failed": 2}, "hang")
    assert culprit(run["test_faults"])[::4] == ("kernel", project.line("test_a.py", "faults"))


@pytest.mark.gpu
def test_a_launch_keeps_its_printf_and_a_hung_kernel_has_its_line(project):
    project.write("test_a.py", LAUNCHES)
    run = project.run("-k", "not overrun")
    assert run.failed == {"test_hang"}
    assert "offset=0" in run.evidence("test_launch", "cute/output.txt").read_text()
    assert culprit(run["test_hang"])[::4] == ("kernel", project.line("test_a.py", "spins"))


@pytest.mark.gpu
@pytest.mark.skipif(sanitizer.find() is None, reason="needs compute-sanitizer")
def test_sanitize_names_the_python_line_of_a_cute_kernel(project):
    project.write("test_a.py", LAUNCHES)
    run = project.run("-k", "overrun", "--gpudebug=sanitize")
    assert culprit(run["test_overrun"]) == (
        "kernel",
        "memcheck",
        "fill",
        "test_a.py",
        project.line("test_a.py", "stores"),
    )

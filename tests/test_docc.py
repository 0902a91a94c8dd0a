"""The mode `docc` and docc's rungs, on the real compiler. Faults are planted in the C++ on its way to g++."""

import pytest

from pytest_gpudebug.packages import is_installed
from pytest_gpudebug.stacks.docc import targets

pytestmark = pytest.mark.skipif(not is_installed("docc.torch"), reason="needs the extra docc")

COMPILER = """#!/bin/sh
for word; do
  case $word in *.cpp)
    grep -q "pragma omp parallel" "$word" && sed -i 's/tanhf\\?(/sinf(/' "$word"
    sed -i 's/= expf(/= (exit(3), 0) + expf(/; s/= cosf(/= no_such_function(/; 1i #include <cstdlib>' "$word";;
  esac
done
exec g++ "$@"
"""
HEADER = """
    import os, unittest, numpy, pytest, torch, docc.torch
    from docc.python import native
    mark, X = pytest.mark.gpudebug, torch.tensor([0.5, 1.0, 2.0, 3.0])
    @pytest.fixture(autouse=True)
    def inference():
        with torch.no_grad(): yield
    def check(f, **options):
        torch.testing.assert_close(torch.compile(f, backend="docc", options=options)(X), f(X))
    def squash(x):
        y = x * 2
        y = torch.tanh(y)  # tanh
        return y + 1
    def grow(x): return torch.exp(x + 1)  # exp
    def wave(x): return torch.cos(x + 1)  # cos
"""
MODE = f"""{HEADER}
    @torch.compile(backend="docc")
    def shift(x): return x + 1
    def target_of(**options):
        seen = []
        check(lambda x: x + 1, on_compile=lambda info: seen.append(info["target"]), **options)
        return seen
    def test_unchanged(): shift(X)
    @mark(target=" None, SEQUENTIAL", debug_build=True)
    def test_several(docc_target): shift(X)
    def test_own_choice_wins(): assert target_of(target="none") == ["none"]
    @mark("off")
    def test_nothing_leaks():
        assert (target_of(), os.environ["DOCC_TMP"]) == (["none"], os.path.abspath("users"))
    @mark(target="none")
    def test_backward():
        with torch.enable_grad():
            shift(x := X.clone().requires_grad_()).backward(X)
    def test_own_folder(monkeypatch, tmp_path):
        monkeypatch.setenv("DOCC_TMP", str(tmp_path))
        shift(X)
        assert list(tmp_path.glob("*/*.so"))
    def test_exits(): check(grow)
    def test_does_not_build(): check(wave)
    @mark(target="rocm")
    def test_no_device(): pass
    def test_no_compiler(monkeypatch):
        monkeypatch.delenv("DOCC_BACKEND_COMPILER")
        monkeypatch.setenv("PATH", "")
        shift(X)
    @mark(target=["none", "sequential"], debug_dump=False)
    class TestOldStyle(unittest.TestCase):
        def test_once(self): shift(X)
    def test_without_docc(): pass
"""
FAULTS = f"""{HEADER}
    def test_target(): check(squash, target="openmp")
    def test_aborts(): check(wave)
    def test_no_toolchain(monkeypatch):
        monkeypatch.setenv("DOCC_BACKEND_COMPILER", "false")
        check(squash, build_thread_count=1)
    def test_own_callback(): check(squash, on_compile=lambda info: info["kind"])
    def test_backward():
        def scale(x, w):
            y = x + 1
            return y * w  # scales
        with torch.enable_grad():
            torch.compile(scale, backend="docc")(X, torch.tensor(2.0, requires_grad=True)).backward(X)
    def test_below():
        def twice(x):
            return x * (3 if torch.compiler.is_compiling() else 2)  # below
        check(twice)
    @native(target="openmp")
    def squash_all(x):  # native
        return numpy.tanh(x)
    def test_native(): numpy.testing.assert_allclose(squash_all(X.numpy()), numpy.tanh(X.numpy()), rtol=1e-5)
"""
# The newer frontend is not on PyPI. This one has its shape: its name, its option, and no training.
NEWER = """
    import dataclasses, torch
    from docc.compiler import DoccOptions
    from docc.torch import torch_program
    @dataclasses.dataclass
    class Options(DoccOptions):
        approximate_math: bool = True
    class PyTorchProgram(torch_program.TorchProgram):
        def __call__(self, *args):
            coarse = self.options.approximate_math and self.options.target == "openmp"
            return super().__call__(*args) * (1.001 if coarse else 1)
    def backend(gm, inputs, *, options=None):
        options = {name: value for name, value in (options or {}).items() if name != "on_compile"}
        program = PyTorchProgram(gm, tuple(inputs), Options(**options))
        program.compile()
        return lambda *args: (program(*args),)
    torch._dynamo.backends.registry._COMPILER_FNS["docc"] = backend
"""


def make(project, source):
    project.write("c++", COMPILER)
    (project.path / "c++").chmod(0o755)
    project.write("test_a.py", source)
    project.write("users/kept.txt", "")
    project.environ.update(DOCC_BACKEND_COMPILER=str(project.path / "c++"), DOCC_TMP=str(project.path / "users"))
    return project


@pytest.fixture(scope="module")
def selected(new_project):
    project = make(new_project(), MODE)
    return project, project.run("--target", "OpenMP", "-rs", "--tb=native", DAISY_CI_RUN_NAME="private-name")


@pytest.fixture(scope="module")
def diagnosed(new_project):
    project = make(new_project(), FAULTS)
    return project, project.run("--gpudebug=auto", "--tb=native")


def builds(entry, *keys):
    return [tuple(build[key] for key in keys) for build in entry["facts"]["docc"]["builds"]]


def culprit(entry):
    return entry["cause"], *(entry["culprit"][part] for part in ("subsystem", "op", "line"))


def test_the_target_reaches_calls_that_name_none_and_no_others(selected):
    _, run = selected
    assert (run.outcomes, run.failed) == (
        {"passed": 9, "failed": 2, "skipped": 2},
        {"test_exits", "test_does_not_build"},
    )
    assert builds(run["test_unchanged"], "target", "graph", "device_resident") == [("openmp", "inference", False)]
    assert [builds(run[f"test_several[{name}]"], "target") for name in ("none", "sequential")] == [
        [("none",)],
        [("sequential",)],
    ]
    assert builds(run["test_backward"], "graph") == [("forward",), ("backward",)]
    assert "was not run for sequential" in run["TestOldStyle::test_once"]["summary"]


@pytest.mark.parametrize("test", ["test_unchanged", "test_own_folder"])
def test_each_stage_and_the_sources_are_attached_without_binaries_or_variables(selected, test):
    _, run = selected
    [(folder,)] = builds(run[test], "folder")
    files = {path.name.removeprefix("__docc_GraphModule."): path for path in run.evidence(test, folder).iterdir()}
    stages = ("py0.parsed", "py2.expanded", "py3.opt", "py4.norm", "py5.post_sched")
    assert {"cpp", "GraphModule_imported.mlir", *(f"{stage}.json" for stage in stages)} <= files.keys()
    assert "#pragma omp" in files["cpp"].read_text()
    assert not [
        name for name, path in files.items() if name.endswith(("o", "properties")) or "private" in path.read_text()
    ]


def test_an_exit_or_a_failed_build_is_one_failure_with_its_source(selected):
    _, run = selected
    assert [run[name]["symptom"] for name in ("test_exits", "test_does_not_build")] == ["crash", "exception"]
    for name in ("test_exits", "test_does_not_build"):
        assert any(path.endswith(".cpp") for path in run[name]["artifacts"])
    assert "no_such_function" in run.output
    assert "--target OpenMP" in run["test_exits"]["rerun"]


def test_a_target_that_cannot_run_is_skipped_with_the_reason(selected):
    _, run = selected
    run.lines.fnmatch_lines_random(
        [
            "SKIPPED * test_a.py:*: docc's target rocm cannot run here: there is no ROCm device",
            "SKIPPED * test_a.py:*: docc's target openmp cannot run here: clang++-21 is not on PATH*=g++",
        ]
    )


def test_a_target_is_blamed_with_op_and_line(diagnosed):
    project, run = diagnosed
    entry = run["test_target"]
    assert culprit(entry) == ("backend", "target:openmp", "aten.tanh", project.line("test_a.py", "tanh"))
    assert list(entry["ladder"]) == ["docc:openmp", "docc:sequential", "docc:none", "aot_eager", "eager", "uncompiled"]
    assert entry["workaround"] == "compile for the target sequential"
    assert any(path.endswith("py5.post_sched.json") for path in entry["artifacts"])


def test_a_build_that_aborts_has_op_line_and_the_compilers_words(diagnosed):
    project, run = diagnosed
    entry = run["test_aborts"]
    assert (entry["symptom"], *culprit(entry)) == (
        "crash",
        "backend",
        "docc",
        "aten.cos",
        project.line("test_a.py", "cos"),
    )
    assert any("no_such_function" in note for note in entry["notes"])


def test_no_op_is_blamed_for_a_broken_toolchain_and_docc_not_for_what_lies_below(diagnosed):
    project, run = diagnosed
    assert culprit(run["test_no_toolchain"]) == ("backend", "toolchain", None, None)
    assert run["test_own_callback"]["cause"] == "inconclusive"
    assert culprit(run["test_below"])[::3] == ("dynamo", project.line("test_a.py", "below"))


def test_a_backward_graph_that_does_not_compile_is_named_so(diagnosed):
    project, run = diagnosed
    at = f"test_a.py:{project.line('test_a.py', 'scales')}"
    assert run["test_backward"]["summary"] == f"docc fails to compile aten.mul at {at} (backward)"


def test_a_program_without_torch_compile_goes_down_the_targets_too(diagnosed):
    project, run = diagnosed
    assert culprit(run["test_native"]) == ("backend", "target:openmp", None, project.line("test_a.py", "native"))
    assert run["test_native"]["ladder"]["docc:off"] == "pass"


def test_trials_build_nothing_in_the_users_folder(diagnosed):
    project, run = diagnosed
    assert (project.path / "users/kept.txt").exists()
    assert len(list(project.path.glob("users/*/"))) <= len(run.failed)


def test_the_newer_frontend_gets_its_target_and_the_rung_with_exact_math(project):
    make(project, HEADER.replace("docc.torch", "docc.pytorch") + "    def test_a(): check(lambda x: x + 1)")
    project.write("newer/docc/pytorch/__init__.py", NEWER)
    run = project.run("--gpudebug", "--gpudebug-target=openmp", PYTHONPATH=str(project.path / "newer"))
    assert culprit(run["test_a"])[:2] == ("precision", "approximate_math")
    assert list(run["test_a"]["ladder"])[:4] == ["docc:openmp", "docc:sequential", "docc:none", "docc:none+exact"]
    assert "--gpudebug-target=openmp" in run["test_a"]["rerun"]


def test_bisect_writes_a_script_for_the_same_target(project):
    make(project, f"{HEADER}    @pytest.mark.compile_bisect(target='openmp')\n    def test_a(): check(squash)")
    run = project.run()
    assert run["test_a"]["facts"]["reproducer"]["ops"] == 1
    assert '{"target": "openmp"}' in run.evidence("test_a", "repro.py").read_text()


@pytest.mark.gpu
@pytest.mark.skipif(bool(reason := targets.lacks_device("cuda") or targets.lacks_compiler("cuda")), reason=str(reason))
def test_the_cuda_target_runs_with_its_checks_and_its_ladder_takes_tensors_on_the_gpu(project):
    source = """
        X = X.cuda()
        def test_a(): check(squash)
        def test_nan():
            x = torch.tensor([float("nan"), 1.0], device="cuda")
            assert torch.compile(lambda x: torch.relu(x), backend="docc")(x)[0].isnan()  # relu
    """
    project.write("test_a.py", HEADER + source.replace("\n    ", "\n"))
    run = project.run("--gpudebug", "--target=cuda", "--gpudebug-set=cuda_debug=1")
    assert builds(run["test_a"], "target", "device_resident") == [("cuda", True)]
    assert any(path.endswith(".cu") for path in run["test_a"]["artifacts"])
    assert culprit(run["test_nan"]) == ("backend", "docc", "aten.relu", project.line("test_a.py", "relu"))

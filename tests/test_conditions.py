"""Trials meet the conditions of the run that failed, and leave the user's cache alone."""

import hashlib
import shutil
import sys

import pytest

LOG1P = """
    import torch
    def f(x):
        return x.log1p().cumsum(0)
    def check():
        x = torch.arange(8.0)
        fast = torch.compile(f, options={"cpp.inject_log1p_bug_TESTING_ONLY": "accuracy"})
        torch.testing.assert_close(fast(x), f(x))
"""


@pytest.fixture(scope="module")
def probed_cache(new_project):
    """A cache with the CPU's probes in it and no test's graphs."""
    project = new_project()
    command = ["python", "-c", "import torch; torch.compile(torch.sin)(torch.ones(3))"]
    assert project.shell(command, TORCHINDUCTOR_CACHE_DIR=str(project.path / "cache")).status == 0
    return project.path / "cache"


@pytest.fixture
def own_cache(project, probed_cache):
    project.environ["TORCHINDUCTOR_CACHE_DIR"] = str(project.path / "cache")
    return shutil.copytree(probed_cache, project.path / "cache")


def contents(folder):
    return {
        path: (path.stat().st_mtime_ns, hashlib.sha1(path.read_bytes()).digest())
        for path in folder.rglob("*")
        if path.is_file()
    }


def test_a_stale_graph_is_found_and_the_users_cache_is_not_touched(project, own_cache):
    source = """
        import torch, torch._inductor.decomposition
        {fault}
        def test_a():
            x = torch.arange(8.0)
            torch.testing.assert_close(torch.compile(torch.lgamma)(x), x.lgamma())
        def test_exact():
            x, f = torch.linspace(3, 9, 999), lambda x: x.lgamma() * x.softmax(0) / 7
            torch.testing.assert_close(torch.compile(f)(x), f(x), rtol=0, atol=0)
    """
    fault = "torch._inductor.decomposition.decompositions[torch.ops.aten.lgamma.default] = lambda x: x + 1"
    project.write("test_a.py", source.format(fault=fault))
    assert project.run().outcomes == {"failed": 2}
    project.write("test_a.py", source.format(fault=""))
    project.write(
        "conftest.py",
        f"""
        import os, shutil, pytest
        os.environ["TORCHINDUCTOR_CACHE_DIR"] = {str(own_cache)!r}
        @pytest.hookimpl(tryfirst=True)
        def pytest_sessionfinish():
            shutil.copytree("cache", "before")
        """,
    )
    run = project.run("--gpudebug=auto", "test_a.py")
    # With an empty cache the second still fails, by rounding.
    for entry in (run["test_a"], run["test_exact"]):
        assert (entry["cause"], entry["culprit"]["subsystem"]) == ("stale_cache", "graph_cache")
    before = {
        path.relative_to(project.path / "before"): state for path, state in contents(project.path / "before").items()
    }
    assert {path.relative_to(own_cache): state for path, state in contents(own_cache).items()} == before


def test_a_damaged_kernel_in_the_cache_is_not_blamed_on_inductor(project, own_cache):
    project.write(
        "test_a.py",
        """
        import os, torch
        def test_a():
            f, x = getattr(torch, os.environ["OP"]), torch.arange(8.0)
            torch.testing.assert_close(torch.compile(lambda x: f(x))(x), f(x))
        """,
    )
    kernels = []
    for op in ("tanh", "erf"):
        before = set(own_cache.glob("*/*.main.so"))
        assert project.run(OP=op).outcomes == {"passed": 1}
        kernels += set(own_cache.glob("*/*.main.so")) - before
    shutil.copy(*kernels)
    entry = project.run("--gpudebug=auto", OP="erf")["test_a"]
    assert (entry["cause"], entry["culprit"]["subsystem"]) == ("stale_cache", "kernel_cache"), entry["trials"]


def test_a_module_that_starts_openmp_and_compiles_at_import_is_diagnosed(project):
    project.write("lib.py", LOG1P)
    project.write(
        "test_a.py",
        """
        import torch, lib
        torch.set_num_threads(2)
        torch.ones(2000, 2000).exp().sum()
        X = torch.arange(8.0)
        RESULT = torch.compile(lib.f, options={"cpp.inject_log1p_bug_TESTING_ONLY": "accuracy"})(X)
        def test_a():
            torch.ones(2000, 2000).exp().sum()
            torch.testing.assert_close(RESULT, lib.f(X))
        """,
    )
    culprit = project.run("--gpudebug=auto", "--gpudebug-timeout=120")["test_a"]["culprit"]
    assert (culprit["op"], culprit["file"], culprit["line"]) == ("aten.log1p", "lib.py", 3)


@pytest.mark.skipif(sys.platform != "linux", reason="only Linux forks a process that has loaded torch")
def test_trials_fork_from_a_process_that_has_loaded_the_module_once(project):
    project.write(
        "test_a.py",
        """
        import torch
        torch.cuda.is_available()
        print("imported", file=open("log", "a"), flush=True)
        def test_a():
            assert torch.compile(torch.sin, backend="eager")(torch.zeros(())) == 1
        """,
    )
    assert len(project.run("--gpudebug=auto", "--gpudebug-writable=log")["test_a"]["trials"]) > 5
    assert project.read("log").count("imported") == 2


def test_under_xdist_a_trial_has_the_workers_threads_and_switches(project):
    project.write("lib.py", LOG1P)
    project.write(
        "test_a.py",
        """
        import os
        os.environ["TORCHINDUCTOR_NAN_ASSERTS"] = "1"
        import pytest, torch, torch._inductor.config, lib
        def test_sets_threads():
            torch.set_num_threads(3)
        @pytest.mark.compile_bisect
        def test_a():
            if torch.get_num_threads() == 3 and torch._inductor.config.nan_asserts:
                lib.check()
        """,
    )
    entry = project.run("-n1")["test_a"]
    assert (entry["cause"], entry["culprit"]["op"]) == ("inductor", "aten.log1p")
    assert "TORCHINDUCTOR_NAN_ASSERTS=1 " in entry["rerun"]


def test_a_project_that_must_be_set_up_before_torch_loads_gets_new_processes(project):
    project.write("conftest.py", "import os, sys\nos.environ['FIRST'] = str('torch' not in sys.modules)")
    project.write(
        "test_a.py",
        """
        import os, torch
        def test_a():
            assert os.environ["FIRST"] == "False"
        """,
    )
    assert project.run("--gpudebug=auto", "--gpudebug-budget=200")["test_a"]["cause"] == "not_compiler"


def test_a_compiler_that_the_control_cannot_switch_off_is_not_cleared(project):
    project.write(
        "test_a.py",
        """
        import subprocess, sys, torch, torch._inductor
        def test_direct():
            x, traced = torch.arange(8.0), torch.fx.symbolic_trace(lambda x: x.log1p())
            fast = torch._inductor.compile(traced, [x], {"cpp.inject_log1p_bug_TESTING_ONLY": "accuracy"})
            torch.testing.assert_close(fast(x), x.log1p())
        def test_in_a_child():
            code = "import os; raise SystemExit(os.environ.get('TORCH_COMPILE_DISABLE') != '1')"
            subprocess.run([sys.executable, "-c", code], check=True)
        def test_no_toolchain():
            torch.compile(torch.sin, options={"cpp.cxx": ("no-such-compiler",)})(torch.ones(3))
        """,
    )
    run = project.run("--gpudebug=auto")
    assert [entry["cause"] for entry in run.record["tests"]] == ["inconclusive"] * 3
    assert "without torch.compile" in run["test_direct"]["summary"]
    assert "another process" in run["test_in_a_child"]["summary"]
    assert "cannot build kernels" in run["test_no_toolchain"]["summary"]


def test_a_pass_at_the_recompile_limit_is_no_pass(project):
    project.write(
        "test_a.py",
        """
        import torch
        ran = []
        def wrong(gm, inputs):
            ran.append(1)
            return lambda *args: [out + 1 for out in gm(*args)]
        def test_a():
            fast = torch.compile(lambda x: x * 2, backend=wrong, dynamic=False)
            fast(torch.ones(1))
            torch._dynamo.config.recompile_limit = 8 if ran else 1
            torch.testing.assert_close(fast(torch.ones(2)), torch.ones(2) * 2)
        """,
    )
    entry = project.run("--gpudebug=auto")["test_a"]
    assert entry["ladder"] == {"wrong": "fail", "eager": "void", "uncompiled": "pass"}
    assert entry["cause"] == "inconclusive"
    assert any("recompile limit" in str(trial["detail"]) for trial in entry["trials"])


def test_a_missing_private_hook_turns_off_one_feature_and_says_so(project):
    project.write("lib.py", LOG1P)
    project.write(
        "test_a.py",
        """
        import torch._inductor.pattern_matcher, torch._inductor.compile_fx, lib
        torch._inductor.fx_passes.post_grad.lazy_init()
        del torch._inductor.fx_passes.group_batch_fusion.apply_group_batch_fusion
        def test_a(): lib.check()
        """,
    )
    run = project.run("--gpudebug=auto")
    assert (run["test_a"]["cause"], run["test_a"]["culprit"]["op"]) == ("inductor", "aten.log1p")
    run.lines.fnmatch_lines(["  finding passes is off: this torch has no *apply_group_batch_fusion"])


def test_a_budget_that_runs_out_gives_the_ladder_so_far(project):
    project.write(
        "test_a.py",
        """
        import time, torch
        def wrong(gm, inputs):
            if len(gm.graph.nodes) < 5:
                time.sleep(600)
            return lambda *args: [out + 1 for out in gm(*args)]
        def test_a():
            f = lambda x: x.sin().cos().exp()
            torch.testing.assert_close(torch.compile(f, backend=wrong)(torch.ones(2)), f(torch.ones(2)))
        """,
    )
    run = project.run("--gpudebug=auto", "--gpudebug-budget=30")
    assert (run.status, run["test_a"]["cause"], run["test_a"]["culprit"]["op"]) == (1, "backend", None)
    assert "budget of 30 s is spent" in run["test_a"]["notes"][-1]
    assert project.survivors() == []


def test_compile_backend_runs_a_test_on_each_rung(project):
    project.write(
        "test_a.py",
        """
        import torch, torch._inductor.config
        torch._inductor.config.cpp.inject_log1p_bug_TESTING_ONLY = "accuracy"
        X = torch.arange(8.0)
        at_import = torch.compile(lambda x: x.log1p())
        def test_named(compile_backend):
            torch.testing.assert_close(torch.compile(torch.log1p, backend=compile_backend)(X), X.log1p())
        def test_decorated(compile_backend):
            torch.testing.assert_close(at_import(X), X.log1p())
        def test_off_again():
            torch.testing.assert_close(at_import(X), X.log1p())
        """,
    )
    run = project.run("-rf")
    failed = [line.split()[1].partition("::")[2] for line in run.output.splitlines() if line.startswith("FAILED")]
    assert failed == ["test_named[inductor]", "test_decorated[inductor]", "test_off_again"]
    assert run.outcomes == {"failed": 3, "passed": 6}

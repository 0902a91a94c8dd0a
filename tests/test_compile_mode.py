"""The mode `compile`: its counts, limits and files, and that it leaves tests and later tests as they were."""

import shutil
from pathlib import Path

import pytest

from pytest_gpudebug.trials import tlparse

MODEL = """
    import torch

    def chatty(x):
        x = x + 1
        print("step")  # print
        return x * 2

    @torch.compile(backend="eager")
    def at_import(x):
        return chatty(x - 1) + 1

    def looping(x):
        for _ in range(3):
            x = x + 1
            torch._dynamo.graph_break()  # loop
        return x

    @torch.compiler.disable
    def kept_out(x):
        return x + 1

    def twice(x):
        x = kept_out(x + 1)  # disabled
        if x.sum() > 0:  # branch
            x = x * 2
        return x

    def tagged(x, tag):  # tagged
        return x + len(tag)

    def loss(w):
        return (w.sin() * 2).sum()
"""

SUITE = """
    import logging, os, pytest, torch
    from model import *

    mode = lambda **settings: pytest.mark.gpudebug("compile", **settings)
    eager = lambda f, **options: torch.compile(f, backend="eager", **options)
    x, counters, compiles = torch.ones(4), torch._dynamo.utils.counters, []
    torch._dynamo.on_compile_start(compiles.append)
    # Other runs share the cache.
    torch.compiler.config.cache_key_tag = os.environ["TEST_PROJECT"]

    def state():
        loggers = [logging.getLogger(name) for name in ("torch", "torch._dynamo", "torch._dynamo.guards.__recompiles")]
        trace = logging.getLogger("torch.__trace")
        return (
            [(each.level, each.propagate) for each in loggers], repr(torch._logging._internal.log_state),
            logging.Logger.handle, trace.filters[:], logging.NullHandler in map(type, trace.handlers),
            torch._dynamo.config.verbose, torch._dynamo.convert_frame._compile,
        )

    BEFORE = state()

    def call_with_tags(count, **options):
        compiled = eager(tagged, **options)
        for length in range(count):
            assert compiled(x, "a" * length)[0] == 1 + length

    def test_earlier():
        at_import(x)

    @mode(max_graph_breaks=1, max_recompiles=0)
    @pytest.mark.parametrize("turn", [1, 2])
    def test_seen_again(turn):
        compiles.clear()
        at_import(x)
        assert compiles

    @mode()
    def test_loop():
        eager(looping)(x)

    @mode(max_graph_breaks=1)
    def test_too_many_breaks():
        eager(twice)(x)

    @mode(max_recompiles=1)
    def test_too_many_recompiles():
        call_with_tags(3)

    @mode(dumps=False)
    @torch._dynamo.config.patch(recompile_limit=2)
    def test_limit():
        call_with_tags(4)

    BUDGETS = [pytest.param(name, marks=mode(**{name: 9})) for name in ("max_recompiles", "max_graph_breaks")]

    @pytest.mark.parametrize("budget", BUDGETS)
    @torch._dynamo.config.patch(recompile_limit=2)
    def test_limit_under_a_budget(budget):
        call_with_tags(4)

    @mode(max_graph_breaks=0)
    def test_own_failure():
        at_import(x)
        raise ValueError("its own")

    @mode()
    def test_fullgraph():
        eager(chatty, fullgraph=True)(x)

    @mode()
    @torch._dynamo.config.patch(error_on_recompile=True)
    def test_error_on_recompile():
        call_with_tags(2)

    @mode()
    @torch._dynamo.config.patch(suppress_errors=True)
    def test_suppressed():
        torch.compile(loss, backend=lambda graph, inputs: 1 / 0)(x)

    @mode(max_graph_breaks=0, max_recompiles=0)
    def test_cond():
        for size in (2, 3):
            torch.cond(x.sum() > 0, lambda y: y + 1, lambda y: y - 1, (torch.ones(size),))

    @pytest.fixture
    def no_dynamo():
        with torch._dynamo.config.patch(disable=True):
            yield

    @mode(max_graph_breaks=0)
    def test_switched_off(no_dynamo):
        at_import(x)

    @mode(logs="+dynamo")
    def test_nothing():
        pass

    @pytest.fixture(scope="module")
    def warmed():
        at_import(x.double())

    @mode(max_recompiles=0)
    @pytest.mark.parametrize("turn", [1, 2])
    def test_shared_fixture(warmed, turn):
        at_import(x)

    @mode(logs=["recompiles", "graph_breaks"])
    def test_own_tools(caplog):
        counters.clear()
        eager(chatty)(x)
        assert sum(counters["graph_break"].values()) == 1
        counters.clear()
        torch._dynamo.reset()
        logging.getLogger("torch._dynamo").addHandler(caplog.handler)
        torch._logging.set_logs(bytecode=True)
        try:
            call_with_tags(2)
        finally:
            torch._logging.set_logs()
            logging.getLogger("torch._dynamo").removeHandler(caplog.handler)
        assert "Recompiling" not in caplog.text
        assert "BYTECODE" in caplog.text or "TORCH_LOGS" in os.environ

    @mode(logs="+dynamo, recompiles", verbose=True)
    def test_logs():
        call_with_tags(2)
        assert not torch._dynamo.config.verbose

    @mode(logs="recompile")
    def test_bad_log_name():
        pass

    @mode()
    def test_own_artifact():
        about = {"name": "my_artifact", "encoding": "string"}
        torch._logging.trace_structured("artifact", lambda: about, payload_fn=lambda: "my payload")

    @pytest.mark.gpudebug("compile", "deterministic", "profile", stacks=False, tlparse=False)
    @pytest.mark.parametrize("compile_backend", ["aot_eager"], indirect=True)
    def test_combined(compile_backend):
        torch.compile(chatty)(x)

    def train():
        torch.compile(loss)(torch.ones(8, requires_grad=True)).backward()

    def test_inductor_fills_the_cache():
        train()

    @mode()
    def test_inductor():
        counters.clear()
        torch.compiler._cache.CacheArtifactManager.clear()
        train()
        torch._dynamo.reset()
        train()
        assert counters["aot_autograd"]["autograd_cache_hit"] == 1
        # The graph has the one entry that it had: none was dropped, and no copy added.
        [key] = set(torch.compiler.save_cache_artifacts()[1].aot_autograd_artifacts)
        assert len(os.listdir(os.path.join(os.environ["TORCHINDUCTOR_CACHE_DIR"], "aotautograd", key))) == 1

    def test_off_again():
        assert state() == BEFORE
        counters.clear()
        at_import(x)
        assert counters["stats"]["unique_graphs"] == 4
"""


@pytest.fixture(scope="module")
def project(new_project):
    project = new_project()
    project.write("model.py", MODEL)
    project.write("test_it.py", SUITE)
    shutil.copy(Path(__file__).parents[1] / "examples" / "test_compile.py", project.path)
    return project


@pytest.fixture(scope="module")
def run(project):
    return project.run("--tb=short", "-rA")


def facts(entry):
    return entry["facts"]["compile"]


def places(events):
    return [(each["file"], each["line"]) for each in events]


def files(run, name):
    entry = run[name]
    return {path.removeprefix(entry["evidence"] + "/"): (run.folder / path).read_text() for path in entry["artifacts"]}


def test_only_the_tests_that_should_fail_do(run):
    failed = {entry["nodeid"].partition("::")[2]: entry["cause"] for entry in run.record["tests"] if entry["symptom"]}
    assert failed == {
        "test_too_many_breaks": "graph_break",
        "test_too_many_recompiles": "recompile",
        "test_limit_under_a_budget[max_recompiles]": "recompile",
        "test_limit_under_a_budget[max_graph_breaks]": "recompile",
        "test_own_failure": "inconclusive",
        "test_fullgraph": "graph_break",
        "test_error_on_recompile": "recompile",
        "test_logs": "inconclusive",
        "test_bad_log_name": "inconclusive",
        "test_update_is_one_graph": "graph_break",
        "test_training_loop_stays_compiled": "recompile",
    }
    assert run.outcomes == {"failed": 10, "errors": 1, "passed": 17}


@pytest.mark.parametrize("name", ["test_seen_again", "test_shared_fixture"])
@pytest.mark.parametrize("turn", [1, 2])
def test_a_break_in_a_callee_counts_once_whatever_was_compiled_before(project, run, name, turn):
    entry = run[f"{name}[{turn}]"]
    assert entry["summary"] == "4 graphs, 1 graph break, 0 recompiles"
    [found] = facts(entry)["graph_breaks"]
    assert (found["function"], found["file"], found["line"]) == (
        "chatty",
        "model.py",
        project.line("model.py", "print"),
    )
    assert "print" in found["reason"]
    assert f"model.py:{found['line']}" in files(run, f"{name}[{turn}]")["compile.txt"]


def test_a_function_that_dynamo_gives_up_is_one_break_and_is_named(project, run):
    [found] = facts(run["test_loop"])["graph_breaks"]
    assert (found["line"], found["uncompiled"]) == (project.line("model.py", "loop"), "looping")
    [found] = facts(run["test_suppressed"])["graph_breaks"]
    assert (found["uncompiled"], "ZeroDivisionError" in found["reason"]) == ("loss", True)


def test_a_budget_names_the_first_break_over_it_and_lists_all(project, run):
    entry, lines = run["test_too_many_breaks"], [project.line("model.py", name) for name in ("disabled", "branch")]
    assert (entry["symptom"], places([entry["culprit"]])) == ("budget", [("model.py", lines[1])])
    assert [note.split()[3] for note in entry["notes"][:2]] == [f"model.py:{line}" for line in lines]


def test_a_recompile_has_its_guard_function_and_line(project, run):
    entry = run["test_too_many_recompiles"]
    assert [(each["function"], each["reason"]) for each in facts(entry)["recompiles"]] == [
        ("tagged", "tag == ''"),
        ("tagged", "tag == 'a'"),
    ]
    assert places([entry["culprit"]]) == [("model.py", project.line("model.py", "tagged"))]


def test_a_hit_of_the_recompile_limit_is_a_note_on_a_passing_test(project, run):
    entry, line = run["test_limit"], project.line("model.py", "tagged")
    assert entry["summary"] == "2 graphs, 0 graph breaks, 1 recompile, 1 recompile limit hit"
    assert places(facts(entry)["recompile_limit"]) == [("model.py", line)]
    assert f"recompile limit hit at model.py:{line} in tagged, so tagged runs uncompiled" in run.output
    assert list(files(run, "test_limit")) == ["compile.txt"]


def test_a_failure_is_blamed_on_a_break_only_if_the_break_raised_it(project, run):
    assert run["test_fullgraph"]["culprit"]["line"] == project.line("model.py", "print")
    assert "tag == ''" in run["test_error_on_recompile"]["summary"]
    entry = run["test_own_failure"]
    assert (entry["symptom"], entry["culprit"]["line"], len(facts(entry)["graph_breaks"])) == ("exception", None, 1)


def test_a_test_that_compiles_nothing_of_its_own_leaves_nothing(run):
    quiet = ("test_cond", "test_nothing", "test_earlier", "test_off_again")
    assert [entry["nodeid"] for entry in run.record["tests"] if entry["nodeid"].endswith(quiet)] == []


def test_a_budget_says_when_it_had_nothing_to_count(run):
    assert "Dynamo is switched off" in run["test_switched_off"]["summary"]


def test_a_tests_own_reset_counters_and_logging_work_and_cost_us_nothing(run):
    assert run["test_own_tools"]["summary"] == "4 graphs, 1 graph break, 1 recompile"
    log = files(run, "test_own_tools")["torch-logs.log"]
    assert ["Graph break in user code" in log, "Recompiling function tagged" in log, "BYTECODE" in log] == [
        True,
        True,
        False,
    ]


def test_logs_go_to_a_file_and_not_to_the_terminal(run):
    log = files(run, "test_logs")["torch-logs.log"]
    assert "TRACE starts_line" in log
    assert "Recompiling function tagged" in log
    assert "TRACE starts_line" not in run.output
    assert "assert not True" in run["test_logs"]["failure"]


def test_the_trace_stays_out_of_a_failing_tests_captured_log(run):
    failures = run.output.partition("= FAILURES =")[2].partition("= PASSES =")[0]
    assert "its own" in failures
    assert "torch.__trace" not in failures


def test_a_wrong_log_name_is_refused_with_the_right_one(project, run):
    assert "Did you mean 'recompiles'?" in run["test_bad_log_name"]["failure"]
    refused = project.run("--gpudebug-set", "logs=dynamo,structured", report="none")
    assert (refused.status, "TORCH_TRACE" in refused.output) == (pytest.ExitCode.USAGE_ERROR, True)


def test_graphs_ir_and_kernels_are_kept_though_the_cache_has_them(project, run):
    found = {name.rpartition("/")[2]: text for name, text in files(run, "test_inductor").items() if "/01-loss/" in name}
    wanted = {
        "fx-dynamo.txt": ".sin()",
        "fx-aot-forward.txt": "aten.sin",
        "fx-aot-backward.txt": "aten.cos",
        "ir_pre_fusion.txt": "ops.sin",
        "ir_post_fusion.txt": "ops.sin",
        "output_code.py": "cpp_fused",
        "backward-ir_post_fusion.txt": "ops.cos",
        "backward-output_code.py": "cos",
    }
    assert [name for name, text in wanted.items() if text not in found[name]] == []
    assert not (project.path / "torch_compile_debug").exists()


def test_the_trace_has_the_tests_own_artifacts_and_names_its_files(run):
    assert "my payload" in files(run, "test_own_artifact")["torch-trace.log"]
    assert "model.py" in files(run, "test_seen_again[2]")["torch-trace.log"]


@pytest.mark.skipif(not tlparse.find(), reason="needs tlparse")
def test_tlparse_renders_the_trace_unless_told_not_to(run):
    page = files(run, "test_seen_again[2]")["tlparse/index.html"]
    assert ("model.py" in page, "(unknown)" in page) == (True, False)
    assert "tlparse/index.html" not in files(run, "test_combined[aot_eager]")


def test_a_tlparse_that_fails_leaves_a_reason_and_no_pages(tmp_path):
    assert "did not start" in tlparse.render(str(tmp_path / "absent"), tmp_path / "trace", tmp_path / "pages")
    if program := tlparse.find():
        assert "ended with status" in tlparse.render(program, tmp_path / "trace", tmp_path / "pages")
    assert list(tmp_path.iterdir()) == []


def test_it_combines_with_other_modes_and_a_forced_backend(run):
    entry, found = run["test_combined[aot_eager]"], files(run, "test_combined[aot_eager]")
    assert (entry["facts"].keys(), facts(entry)["graphs"]) == ({"compile", "deterministic", "profile"}, 2)
    assert "graphs/01-chatty/fx-aot-inference.txt" in found
    assert "graphs/01-chatty/output_code.py" not in found


def test_the_examples_are_traced_to_their_lines(project, run):
    found = [run[name]["culprit"]["line"] for name in ("test_update_is_one_graph", "test_training_loop_stays_compiled")]
    marks = ("branches on a tensor's value", "is compiled for one value of self.step")
    assert found == [project.line("test_compile.py", mark) for mark in marks]
    assert "self.step" in facts(run["test_training_loop_stays_compiled"])["recompile_limit"][0]["reason"]


def test_counts_and_logs_are_the_same_under_xdist_with_torch_logs_set(project, run):
    pytest.importorskip("xdist")
    chosen = "test_it and (seen_again or too_many or test_logs or own_tools or off_again)"
    other = project.run("-n", "1", "-k", chosen, "--gpudebug-dir=other", report="other", TORCH_LOGS="graph_code")
    assert other.outcomes == {"failed": 3, "passed": 4}
    for name in (entry["nodeid"].partition("::")[2] for entry in other.record["tests"]):
        assert facts(other[name]) == facts(run[name])
    assert "Recompiling function tagged" in files(other, "test_logs")["torch-logs.log"]
    assert ("TRACED GRAPH" in other.output, "TRACE starts_line" in other.output) == (True, False)


@pytest.mark.gpu
def test_a_triton_kernel_is_in_the_evidence(new_project):
    project = new_project()
    project.write(
        "test_cuda.py",
        """
        import pytest, torch

        def loss(w):
            return (w.sin() * 2).sum()

        @pytest.mark.parametrize("cache", ["cold", "warm"])
        def test_train(cache):
            w = torch.ones(64, device="cuda", requires_grad=True)
            torch.compile(loss)(w).backward()
            torch.testing.assert_close(w.grad, w.detach().cos() * 2)
        """,
    )
    run = project.run("--gpudebug=compile")
    assert run.outcomes == {"passed": 2}
    for name in ("test_train[cold]", "test_train[warm]"):
        found = files(run, name)
        assert (run[name]["summary"], run[name]["notes"]) == ("1 graph, 0 graph breaks, 0 recompiles", [])
        assert "@triton.jit" in found["graphs/01-loss/output_code.py"]
        assert "@triton.jit" in found["graphs/01-loss/backward-output_code.py"]
        assert "ops.sin" in found["graphs/01-loss/ir_post_fusion.txt"]

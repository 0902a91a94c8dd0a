"""Each switch is seen to work by what torch does, and to be off again for the next test."""

import json

import pytest

SUITE = """
    import os, random, warnings, numpy, pytest, torch, torch._inductor.config as inductor

    STARTED_BLOCKING = os.environ.get("CUDA_LAUNCH_BLOCKING")
    draws = []

    def put():
        return torch.zeros(2).put_(torch.tensor([0, 0]), torch.ones(2))  # put

    def flags():
        return (
            torch.are_deterministic_algorithms_enabled(), torch.is_deterministic_algorithms_warn_only_enabled(),
            torch.backends.cudnn.deterministic, torch.backends.cudnn.benchmark, inductor.deterministic,
            inductor.triton.debug_sync_kernel, torch.is_warn_always_enabled(), torch.autograd._profiler_enabled(),
            os.environ.get("CUBLAS_WORKSPACE_CONFIG"), os.environ.get("CUDA_LAUNCH_BLOCKING"),
            torch.backends.cuda.matmul.fp32_precision, torch.backends.cudnn.conv.fp32_precision,
        )

    def draw():
        return random.random(), numpy.random.rand(), torch.rand(()).item()

    torch.backends.cudnn.benchmark = True
    torch.backends.cuda.matmul.fp32_precision, torch.backends.cudnn.conv.fp32_precision = "tf32", "ieee"
    BEFORE = flags()
    deterministic = lambda *args, **settings: pytest.mark.gpudebug("deterministic", *args, cublas=False, **settings)

    @deterministic()
    def test_refused(): put()

    def test_off_after_a_failure():
        put()
        assert flags() == BEFORE

    @deterministic(warn_only=True)
    @pytest.mark.filterwarnings("error")
    def test_warned(): put()

    def test_fixture(deterministic_algorithms):
        assert torch.empty(3).isnan().all() and torch.backends.cudnn.deterministic
        assert os.environ["CUBLAS_WORKSPACE_CONFIG"] == ":4096:8" and not torch.backends.cudnn.benchmark

    def test_seed_the_stream():
        random.seed(5), numpy.random.seed(5), torch.manual_seed(5)

    @deterministic(seed=7)
    class TestSeeded:
        @pytest.mark.parametrize("turn", range(2))
        def test_same_draws(self, turn):
            draws.append(draw())
            assert draws[-1] == draws[0] and draws[0][0] == random.Random(7).random()

    @deterministic(seed=4, inductor={"max_fusion_size": 4})
    class Base: pass

    @deterministic(seed=9, inductor={"unroll_reductions_threshold": 9})
    class TestNearestWins(Base):
        @pytest.mark.gpudebug(seed=1)
        @pytest.mark.parametrize("seed", [pytest.param(2, marks=pytest.mark.gpudebug(seed=2))])
        def test_parameter(self, seed): assert torch.initial_seed() == seed
        def test_subclass(self):
            assert (torch.initial_seed(), inductor.max_fusion_size, inductor.unroll_reductions_threshold) == (9, 4, 9)

    def test_the_stream_goes_on():
        found = draw()
        test_seed_the_stream()
        assert found == draw()

    @pytest.fixture(scope="module")
    def shared():
        return flags()

    @deterministic()
    def test_a_shared_fixture_is_left_alone(shared):
        assert shared == BEFORE != flags()

    @pytest.mark.gpudebug("blocking")
    def test_blocking():
        assert STARTED_BLOCKING == "1" and inductor.triton.debug_sync_kernel
        assert log(torch.ones(2)).tolist() == [0, 0]

    def test_blocking_fixture(cuda_launch_blocking):
        assert STARTED_BLOCKING == "1"

    @pytest.mark.gpudebug(env={"TORCH_SHOW_CPP_STACKTRACES": 1, "TORCH_DISABLE_ADDR2LINE": 1})
    def test_read_at_import():
        with pytest.raises(RuntimeError, match="Exception raised from"):
            torch.ones(2) + torch.ones(3)

    def count_warnings():
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always")
            for _ in range(3):
                torch.ones(2, dtype=torch.complex64).float()
        return len(caught)

    @pytest.mark.gpudebug(warn_always=True)
    def test_warn_always(): assert count_warnings() == 3

    log = torch.compile(lambda x: x.log())
    def test_compiled_before(): log(-torch.ones(2))

    @pytest.mark.gpudebug(inductor={"nan_asserts": True})
    def test_inductor_config():
        with pytest.raises(AssertionError):
            log(-torch.ones(2))

    @deterministic("profile")
    def test_profiled():
        x = torch.empty(600, 600).fill_(1)
        for _ in range(3):
            (x @ x).sum().item()
        assert torch.are_deterministic_algorithms_enabled()

    @pytest.mark.gpudebug("profile")
    def test_own_profiler():
        with torch.profiler.profile() as own:
            torch.ones(2).cos()
        assert "aten::cos" in [each.key for each in own.key_averages()]

    def test_everything_is_off():
        assert flags() == BEFORE and STARTED_BLOCKING is None and count_warnings() < 3
        assert log(-torch.ones(2)).isnan().all()
        with pytest.raises(RuntimeError) as error:
            torch.ones(2) + torch.ones(3)
        assert "Exception raised from" not in str(error.value)
"""


@pytest.fixture(scope="module")
def suite(run_suite, workers):
    return run_suite(SUITE, *workers)


def test_each_switch_works_and_is_off_for_the_next_test(suite):
    project, run = suite
    assert (run.outcomes, run.failed) == ({"passed": 19, "failed": 1}, {"test_refused"})
    assert project.survivors() == []


def test_an_op_with_no_deterministic_form_is_named(suite):
    project, run = suite
    entry, line = run["test_refused"], project.line("test_a.py", "put")
    assert (entry["cause"], entry["culprit"]["op"], entry["culprit"]["line"]) == ("nondeterministic", "put_", line)
    assert (entry["facts"]["deterministic"]["seed"], entry["trials"], entry["workaround"]) == (0, [], None)
    assert run["test_warned"]["outcome"] == "passed"
    assert f"put_ at test_a.py:{line} has no deterministic form" in run["test_warned"]["summary"]


def test_a_profile_has_the_top_ops_and_a_trace_with_stacks(suite):
    run = suite[1]
    [product] = [op for op in run["test_profiled"]["facts"]["profile"]["ops"] if op["name"] == "aten::mm"]
    assert product["calls"] == 3
    names = {
        event.get("name", "")
        for event in json.loads(run.evidence("test_profiled", "trace.json").read_text())["traceEvents"]
    }
    assert "aten::mm" in names
    assert [name for name in names if name.endswith("test_profiled")]
    assert "aten::mm" in run.evidence("test_profiled", "top-ops.txt").read_text()


def test_modes_of_the_run_need_no_clean_process_and_join_those_of_a_marker(project):
    project.write("pytest.ini", "[pytest]\ngpudebug = Blocking\ngpudebug_set =\n  Seed = 3\n  warn-only=yes\n")
    project.write(
        "test_a.py",
        """
        import os, pytest, torch
        open("imports", "a").write(os.environ["CUDA_LAUNCH_BLOCKING"])
        @pytest.fixture(scope="module")
        def shared(): return torch.initial_seed()
        def test_a(shared):
            assert shared == 4 and torch.is_deterministic_algorithms_warn_only_enabled()
        @pytest.mark.gpudebug("profile", seed=5)
        def test_b():
            assert torch.initial_seed() == 5 and torch.autograd._profiler_enabled()
        @pytest.mark.gpudebug("off")
        def test_c():
            assert not torch.are_deterministic_algorithms_enabled()
        """,
    )
    assert project.run("--gpudebug-set", "seed=4").outcomes == {"passed": 3}
    assert project.read("imports") == "1"


def test_trials_inherit_a_mode_that_alters_the_test(project):
    project.write(
        "test_a.py",
        """
        import os, pytest, torch
        START = os.environ.get("CUDA_LAUNCH_BLOCKING")
        @pytest.mark.gpudebug("blocking", "deterministic")
        def test_a():
            assert not (START and torch.are_deterministic_algorithms_enabled())
        """,
    )
    run = project.run("--gpudebug=auto")
    assert run["test_a"]["cause"] == "not_compiler"
    assert project.shell(run["test_a"]["rerun"]).outcomes == {"failed": 1}


def test_a_conftest_adds_a_mode_a_setting_a_fixture_and_evidence(project):
    project.write(
        "conftest.py",
        """
        import contextlib
        from pytest_gpudebug.modes import Mode, Setting

        @contextlib.contextmanager
        def aid(evidence):
            yield
            evidence.attach("louder.txt", "!" * evidence.settings["volume"])
            raise KeyError("a bug in the mode")

        def pytest_gpudebug_modes():
            return [Mode("loud", "shout", aid, {"volume": Setting(int, 1, "how loud")}, fixture="loudly", needs=())]

        def pytest_gpudebug_failure(evidence, error):
            evidence.note(f"heard {error}")
        """,
    )
    project.write("test_a.py", "def test_a(loudly): raise ValueError('this')\ndef test_b(): pass")
    run = project.run("--gpudebug=loud", "--gpudebug-set", "volume=3")
    assert run.outcomes == {"failed": 1, "passed": 1}
    assert run.evidence("test_a", "louder.txt").read_text() == "!!!"
    assert run["test_a"]["notes"] == [
        "heard this",
        "gpudebug could not finish the mode loud: KeyError: 'a bug in the mode'",
    ]


def test_a_projects_own_fixture_of_the_same_name_is_left_alone(project):
    project.write(
        "test_a.py",
        """
        import sys, pytest
        @pytest.fixture
        def deterministic_algorithms(): return "own"
        def test_a(deterministic_algorithms): assert "torch" not in sys.modules
        """,
    )
    assert project.run().outcomes == {"passed": 1}


def test_a_fixture_asked_for_by_name_works_or_says_why_it_cannot(project):
    project.write(
        "test_a.py",
        """
        def test_late(request): request.getfixturevalue("cuda_launch_blocking")
        def test_in_time(request):
            request.getfixturevalue("gpudebug").attach("words", "kept")
            assert 0
        """,
    )
    run = project.run()
    run.lines.fnmatch_lines(["*cuda_launch_blocking needs CUDA_LAUNCH_BLOCKING from the start of the process*"])
    assert run.evidence("test_in_time", "words.txt").read_text() == "kept"


def test_auto_runs_a_failure_that_speaks_of_nan_or_an_overwrite_in_the_nan_mode(run_suite):
    source = """
        import torch
        def spread(x):
            variance = (x * x).mean() - x.mean() ** 2 - 1
            return variance.sqrt() + 1  # root
        def test_nan(): assert torch.compile(spread, backend="aot_eager")(torch.ones(3)).isfinite()
        def test_overwrite():
            y = torch.ones(2, requires_grad=True).exp()
            y.add_(1)  # write
            y.sum().backward()
        def test_other(): assert torch.ones(()) == 2
    """
    project, run = run_suite(source, "--gpudebug=auto", "--tb=no")
    found = [(run[name]["culprit"]["op"], run[name]["culprit"]["line"]) for name in ("test_nan", "test_overwrite")]
    assert found == [
        ("aten.sqrt", project.line("test_a.py", "root")),
        ("aten.add_", project.line("test_a.py", "write")),
    ]
    assert {entry["cause"] for entry in run.record["tests"]} == {"not_compiler"}
    assert run.evidence("test_overwrite", "autograd-graph.txt").exists()
    assert not [trial for trial in run["test_other"]["trials"] if "nan" in trial["switches"]]

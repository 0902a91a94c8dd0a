"""Options, ini keys and markers, as people type them."""

import sys

import pytest

FAILS = "def test_fails(): assert 0"


def test_off_imports_no_torch_and_changes_nothing(pytester):
    pytester.makepyfile(
        """
        import os, sys
        def test_off():
            ours = {name for name in sys.modules if name.startswith("pytest_gpudebug.")}
            declared = ("plugin", "imports", "hookspecs", "settings", "plans", "packages", "quantities")
            declared += ("target_option", "modes", "stacks", "stacks.runner", "stacks.torch", "stacks.cute")
            declared += ("stacks.docc", "stacks.docc.targets", "defaults", "paths")
            declared += ("execution", "execution.sandboxes", "execution.sandboxes.spec")
            others = ours - {f"pytest_gpudebug.{name}" for name in declared}
            assert {name.split(".")[1] for name in others} == {"modes"}
            assert "torch" not in sys.modules
            assert not [name for name in os.environ if "GPUDEBUG" in name]
        def test_fails(): assert 0
        """
    )
    result = pytester.runpytest_subprocess()
    result.assert_outcomes(passed=1, failed=1)
    result.stdout.no_fnmatch_line("*gpudebug:*")
    assert not (pytester.path / "gpudebug-report").exists()


def test_auto_imports_no_torch_and_leaves_the_environment(pytester):
    pytester.makepyfile(
        """
        import os, sys
        def test_on():
            assert "torch" not in sys.modules
            assert not [name for name in os.environ if "GPUDEBUG" in name]
        """
    )
    pytester.runpytest_subprocess("--gpudebug=auto").assert_outcomes(passed=1)


@pytest.mark.parametrize(
    "args",
    [["--gpudebug=auto"], ["--gpudebug", " Bisect, AUTO "], ["--gpudebug"], ["-o", "gpudebug=Auto"]],
    ids=str,
)
def test_a_mode_is_switched_on_however_it_is_typed(pytester, args):
    pytester.makepyfile(FAILS)
    pytester.runpytest_subprocess(*args).stdout.fnmatch_lines(["gpudebug: [[]not_compiler[]]*"])


def test_off_cancels_the_ini_file(pytester):
    pytester.makeini("[pytest]\ngpudebug = auto")
    pytester.makepyfile(FAILS)
    result = pytester.runpytest_subprocess("--gpudebug=off")
    result.assert_outcomes(failed=1)
    result.stdout.no_fnmatch_line("*gpudebug:*")


def test_pyproject_may_hold_lists_and_numbers(pytester):
    pytester.makepyprojecttoml(
        '[tool.pytest.ini_options]\ngpudebug = ["auto"]\ngpudebug_budget = 90\ngpudebug_dir = "out/my report"'
    )
    pytester.makepyfile(FAILS)
    pytester.runpytest_subprocess().assert_outcomes(failed=1)
    assert (pytester.path / "out/my report/report.json").exists()


@pytest.mark.skipif(pytest.version_tuple < (9,), reason="pytest 9 added the table")
def test_the_native_toml_table_takes_numbers(pytester):
    pytester.makepyprojecttoml('[tool.pytest]\ngpudebug = "auto"\ngpudebug_budget = 0.001')
    pytester.makepyfile(FAILS)
    pytester.runpytest_subprocess().stdout.fnmatch_lines(["*budget of 0.001 s*"])


@pytest.mark.parametrize(
    ("args", "message"),
    [
        (["--gpudebug=bisct"], "*unknown mode 'bisct'. The modes are: auto, bisect, *, off"),
        (["-o", "gpudebug=fast"], "*ini file: unknown mode 'fast'*"),
        (["--gpudebug", "tests/"], "*Name the mode: --gpudebug=auto tests/"),
        (["--gpudebug-budget=soon"], "*--gpudebug-budget must be a positive number of seconds, not 'soon'"),
        (["-o", "gpudebug_budget=soon"], "*gpudebug_budget in the ini file*'soon'*"),
        (["--gpudebug-timeout=-1"], "*--gpudebug-timeout must be a positive*"),
        (["--gpudebug=auto", "--gpudebug-dir=tests/test_a.py/x"], "*test_a.py is a file, not a folder*"),
    ],
    ids=lambda value: value[-1] if isinstance(value, list) else "",
)
def test_a_bad_option_is_a_usage_error_that_names_the_fix(pytester, args, message):
    pytester.makepyfile(**{"tests/test_a": FAILS})
    result = pytester.runpytest_subprocess(*args)
    assert result.ret == pytest.ExitCode.USAGE_ERROR
    result.stderr.fnmatch_lines([message])


@pytest.mark.parametrize(
    ("marker", "message"),
    [
        ("gpudebug('nope')", "unknown mode 'nope'. The modes are: auto, bisect"),
        (
            "gpudebug('auto', ceiling=3)",
            "unknown setting 'ceiling'. The settings are: timeout, gpus_per_worker, reproducer",
        ),
        ("compile_bisect('x')", "takes no positional arguments"),
        ("compile_bisect(timeout='long')", "timeout must be a positive number"),
    ],
)
def test_a_bad_marker_is_a_usage_error(pytester, marker, message):
    pytester.makepyfile(f"import pytest\n@pytest.mark.{marker}\ndef test_a(): pass")
    result = pytester.runpytest_subprocess()
    assert result.ret == pytest.ExitCode.USAGE_ERROR
    assert message in result.stderr.str()


def test_a_bad_marker_is_named_under_xdist(pytester):
    pytester.makepyfile("import pytest\n@pytest.mark.gpudebug('nope')\ndef test_a(): pass")
    result = pytester.runpytest_subprocess("-n1")
    assert result.ret not in (pytest.ExitCode.OK, pytest.ExitCode.INTERNAL_ERROR)
    assert "unknown mode 'nope'" in result.stdout.str()


@pytest.mark.parametrize("args", [[], ["-n2"]], ids=["serial", "xdist"])
def test_a_marker_needs_no_flag_and_covers_only_its_tests(project, args):
    project.write(
        "test_a.py",
        """
        import pytest
        @pytest.mark.compile_bisect
        def test_marked(): assert 0
        @pytest.mark.gpudebug("auto", timeout=60)
        class TestClass:
            def test_inherits(self): assert 0
        def test_plain(): assert 0
        """,
    )
    run = project.run("--strict-markers", *args)
    assert run.outcomes == {"failed": 3}
    assert {entry["nodeid"] for entry in run.record["tests"]} == {
        "test_a.py::test_marked",
        "test_a.py::TestClass::test_inherits",
    }
    assert run["test_marked"]["cause"] == "not_compiler"


def test_a_green_run_with_markers_leaves_no_folder(project):
    project.write("test_a.py", "import pytest\n@pytest.mark.compile_bisect\ndef test_a(): pass")
    assert project.run().outcomes == {"passed": 1}
    assert not (project.path / "gpudebug-report").exists()


@pytest.mark.parametrize(
    "args",
    [["--collect-only"], ["-p", "no:xdist"], ["-p", "no:cacheprovider"], ["-p", "no:terminal"]],
    ids=str,
)
def test_it_works_without_other_plugins_and_without_running(project, args):
    project.write("test_a.py", FAILS)
    run = project.run("--gpudebug=auto", *args)
    if args == ["--collect-only"]:
        assert (run.status, run.record) == (0, None)
    else:
        assert (run.status, run["test_fails"]["cause"]) == (1, "not_compiler")


def test_pytest_main_in_a_script_returns_once(project):
    project.write("test_a.py", FAILS)
    project.write("main.py", "import pytest\nprint('returned', int(pytest.main(['--gpudebug=auto'])))")
    run = project.shell("python main.py")
    assert run.output.count("returned 1") == 1
    assert run["test_fails"]["cause"] == "not_compiler"


def test_path_options_expand_variables_and_reject_undefined_ones(project):
    project.write("test_a.py", FAILS)
    project.write("pytest.ini", "[pytest]\ngpudebug_dir = $HOME/a$$b\ngpudebug_python = ${PYTHON}")
    environ = {"HOME": str(project.path / "home"), "PYTHON": sys.executable}
    run = project.run("--gpudebug-timeout=60", "--gpudebug-baseline=$HOME/old", report="home/a$b", **environ)
    assert run.record["run"]["baseline"]["folder"].endswith("home/old")
    assert not list(project.path.glob("$*"))
    for argument, message in (
        (
            "--gpudebug-dir=$UNDEFINED/a",
            "--gpudebug-dir: '$UNDEFINED/a' uses the environment variable UNDEFINED, which",
        ),
        ("-ogpudebug_baseline=${HOME", "gpudebug_baseline in the ini file: '${HOME' has a $ that starts neither"),
    ):
        run = project.run(argument, **environ)
        assert (run.status, message in run.output) == (pytest.ExitCode.USAGE_ERROR, True)

"""A test that ends its process does not lose the coverage data of other tests."""

import sys

import coverage
import pytest

LIBRARY = """
    def before_crash(value):
        if value:
            return 1
        return 2
    def between_crashes():
        return 3
    def after_crashes():
        return 4
    def uncovered():
        return 5  # uncovered
"""
SUITE = """
    import ctypes, os, signal, pytest
    def test_before():
        import library
        assert library.before_crash(True) == 1
    def test_crash(): {crash}
    def test_between():
        import library
        assert (library.before_crash(False), library.between_crashes()) == (2, 3)
    def test_sigkill(): os.kill(os.getpid(), signal.SIGKILL)
    @pytest.mark.gpudebug("isolate")
    def test_isolated():
        import library
        assert library.after_crashes() == 4
"""
PYTEST_COV = ["pytest", "--cov=library", "--cov-branch"]


@pytest.mark.parametrize(
    ("command", "core", "crash"),
    [
        (["pytest", "--cov=library"], "sysmon", "ctypes.string_at(0)"),
        ([*PYTEST_COV, "--cov-context=test", "-n1"], "ctrace", "os._exit(1)"),
        (["coverage", "run", "--branch", "--include=library.py", "-m", "pytest"], "pytrace", "os._exit(1)"),
    ],
    ids=["lines", "branches, contexts and xdist", "coverage run"],
)
def test_coverage_survives_several_crashes(project, command, core, crash):
    project.write("library.py", LIBRARY)
    project.write("test_a.py", SUITE.format(crash=crash))
    # Loading the other installed plugins would double the duration of each run.
    plugins = "pytest_gpudebug.plugin,xdist.plugin,pytest_cov.plugin"
    project.environ.update(PYTEST_DISABLE_PLUGIN_AUTOLOAD="1", PYTEST_PLUGINS=plugins)
    run = project.shell([sys.executable, "-m", *command, "--gpudebug-timeout=120"], COVERAGE_CORE=core)
    assert run.outcomes == {"passed": 3, "failed": 2}
    assert [path.name for path in project.path.glob(".coverage*")] == [".coverage"]
    measurement = coverage.Coverage(data_file=project.path / ".coverage", config_file=False)
    measurement.load()
    path, data = str(project.path / "library.py"), measurement.get_data()
    assert measurement.analysis2(path)[3] == [project.line("library.py", "uncovered")]
    if core != "sysmon":
        assert {(2, 3), (2, 4)} <= set(data.arcs(path))
    if "--cov-context=test" in command:
        contexts = data.contexts_by_lineno(path)
        expected = [[f"test_a.py::test_{name}|run"] for name in ("before", "between", "isolated")]
        assert [contexts[line] for line in (3, 6, 8)] == expected
    data.close()

"""Whatever crosses between processes arrives as it is in a plain run, and the package keeps to its own layout."""

import ast
import graphlib
import html
import importlib.util
import json
import re
from pathlib import Path
from xml.etree import ElementTree

import pytest

import pytest_gpudebug

SUITE = r"""
    import asyncio, enum, os, pathlib, unittest, warnings, pytest

    class Version(str): pass
    class Colour(enum.Enum): RED = 1

    def note(words):
        if "GPUDEBUG_CACHE" not in os.environ:
            print(words, file=open("log", "a"), flush=True)

    @pytest.fixture(scope="class")
    def of_class():
        yield
        note("class down")
        raise ValueError("in the teardown of a class")
    @pytest.fixture(scope="module")
    def of_module():
        yield
        note("module down")

    @pytest.mark.parametrize("odd", [Colour.RED, pathlib.Path("a/b"), Version("2.0"), "\udc80"])
    def test_odd_data(odd, gpudebug):
        gpudebug.attach("odd.txt", "\x00")
        raise ValueError(repr(odd), "\x1b[31m\x00</pre><script>alert(1)</script>")
    class TestScoped:
        def test_last_of_its_class(self, of_class, of_module): assert 0
    class Case(unittest.TestCase):
        def test_subtests(self):
            for name in ("good", "bad"):
                with self.subTest(name=name):
                    self.assertEqual(name, "good")
    @pytest.mark.asyncio
    async def test_async():
        await asyncio.sleep(0)
        assert 0
    @pytest.mark.xfail(strict=True)
    def test_xpasses(): pass
    def test_warns(): warnings.warn("is an error", UserWarning)
    def test_passes(): pass
    def documented():
        '''
        >>> 1 + 1
        3
        '''
"""
ARGS = ("--doctest-modules", "--junitxml=out.xml", "--html=out.html", "-Werror:is an error", "-rf")
LAST = "import os\ndef test_last():\n    if os.environ.get('DIES'): os.abort()\n    assert 0"


def run_of(new_project, *args, **environ):
    project = new_project().enable_all_plugins()
    project.write("test_a.py", SUITE)
    project.write("test_b.py", LAST)
    return project, project.run(*ARGS, *args, **environ)


def junit_of(project):
    cases = ElementTree.parse(project.path / "out.xml").iter("testcase")
    # Our attachments are in system-out.
    return sorted((case.get("name"), [child.tag for child in case if child.tag != "system-out"]) for case in cases)


@pytest.fixture(scope="module")
def plain(new_project):
    return run_of(new_project)


@pytest.fixture(
    scope="module",
    params=[("isolate", "", []), ("isolate", "", ["-n1"]), ("auto", "yes", []), ("auto", "yes", ["-n1"])],
    ids=["clean processes", "clean processes and xdist", "replayed after a crash", "xdist and a crash"],
)
def crossed(new_project, request):
    mode, dies, args = request.param
    return run_of(new_project, f"--gpudebug={mode}", "--gpudebug-budget=3", *args, DIES=dies)


def test_outcomes_and_junit_are_those_of_a_plain_run(plain, crossed):
    assert (crossed[1].status, crossed[1].outcomes) == (plain[1].status, plain[1].outcomes)
    assert junit_of(crossed[0]) == junit_of(plain[0])


def test_fixtures_are_torn_down_once_although_the_test_fails_and_a_teardown_raises(crossed):
    assert crossed[0].read("log").splitlines() == ["class down", "module down"]


@pytest.mark.skipif(pytest.version_tuple < (9,), reason="pytest 9 added subtests")
def test_a_subtest_keeps_its_label(crossed):
    [label] = re.findall(r"^SUBFAILED(\S+)", crossed[1].output, re.MULTILINE)
    # xdist adds quotes of its own.
    assert (label.replace('"', "") if "created: 1" in crossed[1].output else label) == "(name='bad')"


def test_odd_parameters_reach_the_report_with_their_evidence(crossed):
    odd = [entry for entry in crossed[1].record["tests"] if "test_odd_data" in entry["nodeid"]]
    assert [sum(name.endswith("/odd.txt") for name in entry["artifacts"]) for entry in odd] == [1] * 4


def test_the_html_report_is_the_runs_own_and_markup_stays_text(plain, crossed):
    def tests_in(project):
        return json.loads(html.unescape(re.search(r'data-jsonblob="(.*?)"', project.read("out.html"))[1]))["tests"]

    assert tests_in(crossed[0]).keys() == tests_in(plain[0]).keys()
    assert "<script>alert" not in crossed[0].read("out.html")


def test_a_clean_process_waits_for_no_debugger_and_has_no_warning_of_its_own(project):
    project.write("test_a.py", "def test_a(): breakpoint()\ndef test_b(): assert 0")
    run = project.run("--gpudebug=isolate", "--pdb", "-Werror", "-pno:asyncio")
    assert (run.outcomes, "(Pdb)" in run.output) == ({"passed": 1, "failed": 1}, False)


def test_isolate_does_not_fork_after_an_import_has_started_openmp(project):
    work = "(torch.ones(600, 600) @ torch.ones(600, 600)).exp().sum()"
    project.write("test_a.py", f"import torch\ntorch.set_num_threads(2)\n{work}\ndef test_a(): {work}\ntest_b = test_a")
    assert project.run("--gpudebug=isolate", "--gpudebug-timeout=30").outcomes == {"passed": 2}


def test_a_failure_in_any_phase_gets_evidence_before_its_fixtures_let_go(project):
    project.write(
        "conftest.py",
        """
        import pytest
        held = []
        @pytest.fixture
        def resource():
            held.append("the resource")
            yield
            held.clear()
        def pytest_gpudebug_failure(evidence): evidence.note(f"held: {held}")
        """,
    )
    project.write(
        "test_a.py",
        """
        import pytest
        @pytest.fixture
        def bad_setup(resource): raise ValueError
        @pytest.fixture
        def bad_teardown(resource):
            yield
            raise ValueError
        def test_setup(bad_setup): pass
        def test_call(resource): assert 0
        def test_teardown(bad_teardown): pass
        """,
    )
    run = project.run("--gpudebug=auto")
    assert ["held: ['the resource']" in entry["notes"] for entry in run.record["tests"]] == [True] * 3


PACKAGE = Path(pytest_gpudebug.__file__).parent
STACKS = ("stacks.torch", "stacks.cute", "stacks.docc")
# The private names of pytest, xdist and pytest-html.
ADAPTERS = ("stacks.runner", "run.workers", "report.pytest_html")
ELSEWHERE = {
    "stacks.symbols": {"_handle"},
    "trials.fork_safety": {"_forkserver", "_forkserver_pid", "_target", "_lock"},
}
PUBLIC = ("_asdict", "_replace", "_exit", "_getframe")


@pytest.fixture(scope="module")
def trees():
    """By the module's name within the package."""
    paths = (path.relative_to(PACKAGE) for path in PACKAGE.rglob("*.py"))
    return {".".join(path.with_suffix("").parts): ast.parse((PACKAGE / path).read_bytes()) for path in paths}


def imports_in(module, tree):
    """In full, and also those within functions. Of `from a import b` it gives `a.b`."""
    package = f"{PACKAGE.name}.{module}".rpartition(".")[0]
    for node in ast.walk(tree):
        if isinstance(node, ast.Import):
            yield from (each.name for each in node.names)
        elif isinstance(node, ast.ImportFrom):
            source = importlib.util.resolve_name("." * node.level + (node.module or ""), package)
            yield from (f"{source}.{each.name}" for each in node.names)


def users_of(trees, *libraries):
    found = ((module, name) for module, tree in trees.items() for name in imports_in(module, tree))
    return {module for module, name in found if name.partition(".")[0] in libraries}


def outside(modules, *places):
    return sorted(module for module in modules if not module.startswith(places))


def private_names_in(tree):
    for node in ast.walk(tree):
        match node:
            case ast.Attribute(value=ast.Name(id="self" | "cls")):
                pass
            case (
                ast.Attribute(attr=name)
                | ast.keyword(arg=str(name))
                | ast.Call(func=ast.Name(id="getattr" | "hasattr" | "setattr"), args=[_, ast.Constant(str(name)), *_])
            ) if re.match("_[^_]", name) and name not in PUBLIC:
                yield name


def test_no_modules_import_each_other_even_within_functions(trees):
    def module_of(name):
        parent = name.rpartition(".")[0]
        return next(
            each for each in (name, f"{name}.__init__", parent, f"{parent}.__init__".lstrip(".")) if each in trees
        )

    own = f"{PACKAGE.name}."
    graph = {
        module: {module_of(name.removeprefix(own)) for name in imports_in(module, tree) if name.startswith(own)}
        for module, tree in trees.items()
    }
    graphlib.TopologicalSorter(graph).prepare()


def test_only_the_stacks_import_the_compilers(trees):
    assert outside(users_of(trees, "torch", "triton", "cutlass", "docc", "numpy"), *STACKS) == []


def test_only_trials_start_processes(trees):
    # `family` only adds to the environment of those that a test starts.
    assert outside(users_of(trees, "subprocess", "multiprocessing"), "trials.", "faults.family") == []


def test_the_private_names_of_each_library_have_their_place(trees):
    assert outside(users_of(trees, "_pytest", "xdist", "execnet", "pytest_html"), *ADAPTERS) == []
    used = {module: set(private_names_in(trees[module])) for module in outside(trees, *STACKS, *ADAPTERS)}
    assert [(module, name) for module, names in used.items() for name in names - ELSEWHERE.get(module, set())] == []

"""`--target` and `--gpudebug-target`, beside a project's own option. Nothing here compiles."""

import pytest

from pytest_gpudebug.packages import is_installed

needs_docc = pytest.mark.skipif(not is_installed("docc.compiler"), reason="needs the extra docc")

# Only the option is under test, so no frontend has to load torch.
LIGHT = "from pytest_gpudebug.stacks.docc import backend\nbackend.FRONTENDS = ()\n"
OWNER = "def pytest_addoption(parser): parser.addoption('--target', {})\n"
TEST = """
    def test_a(docc_target, pytestconfig):
        print(f"\\nours={docc_target} theirs={pytestconfig.getoption('--target', None)}")
"""


def seen(project, *args, conftests=None):
    conftests = {"": "", **(conftests or {})}
    for folder, text in conftests.items():
        project.write(f"{folder}conftest.py", LIGHT + text)
    project.write("pkg/checks/test_a.py", TEST)
    run = project.run("-rP", "-p", "no:asyncio", *args)
    return sorted(line for line in run.output.splitlines() if line.startswith("ours=")) or run.output


@needs_docc
@pytest.mark.parametrize(
    ("args", "conftests", "expected"),
    [
        ([], {}, ["none None"]),
        (["--target", "openmp", "-n1"], {}, ["openmp None"]),
        (
            ["--gpudebug-target=openmp", "--target=Sequential, none", "--gpudebug-set=target=openmp"],
            {},
            ["none None", "sequential None"],
        ),
        (["--target=staging"], {"": OWNER.format("")}, ["none staging"]),
        (["--target=cuda"], {"": OWNER.format("choices=['cpu', 'cuda']")}, ["none cuda"]),
        (["--target"], {"": OWNER.format("action='store_true'")}, ["none True"]),
        (["--gpudebug-target=openmp"], {"": OWNER.format("default='x86'")}, ["openmp x86"]),
        (["--target=openmp"], {"": OWNER.format("choices=['none', 'openmp']")}, ["openmp openmp"]),
        (["--target=openmp", "-n1"], {"pkg/checks/": OWNER.format("")}, ["openmp openmp"]),
        (
            ["--target=mine"],
            {"": "import docc.compiler.target_registry as r; r.register_target('mine', print)"},
            ["mine None"],
        ),
    ],
    ids=lambda value: " ".join(value) if isinstance(value, list) else "",
)
def test_each_side_gets_the_target_that_is_meant_for_it(project, args, conftests, expected):
    assert seen(project, *args, conftests=conftests) == ["ours={} theirs={}".format(*each.split()) for each in expected]


@needs_docc
def test_the_ini_file_gives_a_default_and_several_targets_run_every_test(project):
    project.write("pytest.ini", "[pytest]\ngpudebug_target = none openmp")
    project.write("test_b.py", "def test_b(): pass")
    assert project.run("--co", "-q").output.splitlines()[:2] == ["test_b.py::test_b[none]", "test_b.py::test_b[openmp]"]
    assert project.run("--co", "-q", "--gpudebug=off").output.splitlines()[0] == "test_b.py::test_b"


@needs_docc
@pytest.mark.parametrize("args", [["--target=opnemp"], ["--gpudebug-target="], ["--gpudebug-set=target=opnemp"]])
def test_an_unknown_target_is_a_usage_error(project, args):
    run = project.run(*args)
    assert (run.status, "must be one or more of docc's targets (none, sequential, openmp" in run.output) == (4, True)


def test_a_projects_own_option_switches_nothing_on(project):
    project.write("conftest.py", OWNER.format(""))
    project.write("test_a.py", "import sys\ndef test_a(): assert 'pytest_gpudebug.run' not in sys.modules")
    assert project.run("--target=openmp").outcomes == {"passed": 1}


@pytest.mark.parametrize(("mode", "package"), [("cute", "cutlass"), ("docc", "docc")])
def test_a_mode_without_its_package_names_the_install_command(project, mode, package):
    # As the unrelated packages of these names are.
    project.write(f"other/{package}/__init__.py", "")
    project.write("test_a.py", f"import pytest\n@pytest.mark.gpudebug({mode!r})\ndef test_a(): pass")
    project.write("conftest.py", "import sys; sys.path.insert(0, 'other')")
    run = project.run()
    assert (run.status, f"pip install 'pytest-gpudebug[{mode}]'" in run.output) == (4, True)

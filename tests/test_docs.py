"""The docs show what their examples really print, and their commands, markers and links work."""

import ast
import contextlib
import re
import shlex
import shutil
import sys
from pathlib import Path

import pytest
import torch
from test_extension import EXAMPLE_RUN

from pytest_gpudebug import cli, plans, settings
from pytest_gpudebug.modes import BUILT_IN
from pytest_gpudebug.packages import is_installed

ROOT = Path(__file__).parents[1]
PAGES = {
    page.relative_to(ROOT).as_posix(): page.read_text(encoding="utf-8")
    for page in (ROOT / "README.md", *sorted(ROOT.glob("docs/*.md")))
}
BLOCK = re.compile(r"^```(\w*)\n(.*?)^```", re.DOTALL | re.MULTILINE)


def examples(*names):
    return [f"examples/test_{name}.py" for name in names]


# Examples share a run where their options allow it, since each run loads torch.
RUNS = {
    "compiler": [*examples("aliased_output", "miscompile", "not_a_bug"), "--gpudebug=auto"],
    "markers": examples("memory", "deterministic", "fixture", "nan", "order", "profile", "switches"),
    "faults": [*examples("faults", "distributed"), "--gpudebug=auto", "--gpudebug-timeout=2"],
    "cute": examples("cute"),
    "docc": [*examples("docc"), "--gpudebug=auto", "-n2", "--tb=native"],
}


def run_examples(project, name, **environ):
    shutil.copytree(ROOT / "examples", project.path / "examples")
    return project.run(*RUNS[name], **environ)


def blocks(page, *languages):
    return [text for language, text in BLOCK.findall(PAGES[page]) if language in languages]


def shown(page):
    return blocks(page, "text")[0]


def spans(page):
    return [" ".join(span.split()) for span in re.findall(r"`([^`]+)`", BLOCK.sub("", PAGES[page]))]


def commands(program, languages=("", "sh", "yaml", "text"), inline=True):
    """The arguments of each use of a program, with a page that has it."""
    start = rf"(?:^ *|(?:run|script|again): |git bisect run |python -m ){program} (?![ =])(.*)"
    found = {}
    for page, text in PAGES.items():
        indented = re.findall(r"^    .*", BLOCK.sub("", text), re.MULTILINE)
        for code in (*blocks(page, *languages), *indented, *spans(page) * inline):
            for rest in re.findall(start, code, re.MULTILINE):
                found[tuple(shlex.split(re.split(r" (?:>>|&&|\|) ", rest)[0], comments=True))] = page
    return found


def test_the_examples_are_diagnosed_as_the_readme_shows(project):
    run = run_examples(project, "compiler")
    printed = [re.sub(r"(?<=test_loudness-)\w+/$", "...", line) for line in run.output.splitlines()]
    lines = shown("docs/verdicts.md").splitlines()
    if torch.__version__.startswith("2.16"):
        # The README shows a real bug of this release.
        lines[:0] = shown("README.md").splitlines()
    # The sizes of the errors depend on the CPU, and the command may begin with variables of this run.
    assert [line for line in lines if line not in printed and "off by" not in line and "again: " not in line] == []
    assert run["test_loudness"]["rerun"].endswith(lines[-1].removeprefix("  again: "))
    assert [run[name]["cause"] for name in ("test_rounding", "test_custom_op")] == ["precision", "custom_op"]
    # As a user would apply it: with the wrong graph still in the cache.
    project.write("conftest.py", run["test_loudness"]["workaround"].partition("\n")[2])
    assert project.run("examples/test_miscompile.py").outcomes == {"passed": 1}


@pytest.fixture(scope="module")
def run(new_project):
    return run_examples(new_project(), "markers")


def test_each_modes_example_finds_its_fault(run):
    assert run["test_last_write_wins"]["culprit"]["op"] == "put_"
    assert "by NaN or Inf" in run["test_padding_is_zero"]["notes"][-1]
    assert "the gradient of alpha is wrong" in run["test_leaky_gradient"]["failure"]
    assert run["test_checkpoint_size"]["culprit"]["test"] == "examples/test_order.py::test_precise_sum"
    assert run["test_collecting_is_cheap"]["facts"]["profile"]["ops"][0]["name"] == "aten::cat"
    assert "discards the imaginary part" in run["test_spectrum_keeps_its_phase"]["failure"]
    assert [entry["cause"] for entry in run.record["tests"] if "test_nan.py" in entry["nodeid"]].count("nan") == 2


def test_each_leak_of_the_memory_example_has_its_holder_and_line(run):
    leaks = {
        "test_global_list": ("ACTIVATIONS[0]", "layer(torch.randn(512, 256))"),
        "test_closure": ("smooth.<closure recent>[0]", "frame.clone()"),
        "test_retained_graph": ("LOSSES[0].grad_fn.<TanhBackward0>._saved_result", "torch.tanh("),
        "test_module_cache": ("rotary.tables[2048]", "torch.rand_like(x).cos()"),
        "test_function_cache": ("causal_mask.<cache>[1024]", ".tril()"),
    }
    for name, (holder, source) in leaks.items():
        assert run[name]["facts"]["memory"]["holders"][0]["name"] == f"test_memory.{holder}"
        assert source in run[name]["culprit"]["source"]
    failed = {entry["nodeid"] for entry in run.record["tests"] if entry["symptom"]}
    others = {name.partition("::")[2] for name in failed if "test_memory.py" in name} - leaks.keys()
    assert (others, run["test_huge_request"]["cause"]) == ({"test_huge_request"}, "huge_request")
    assert shown("docs/memory.md") in run.output


def test_the_examples_of_faults_print_what_their_pages_show(project):
    run = run_examples(project, "faults")
    assert run.outcomes == {"passed": 1, "failed": 3}
    for page in ("faults", "distributed"):
        # The native functions depend on the CPU.
        assert shown(f"docs/{page}.md").partition("  native code")[0] in run.output


@pytest.mark.parametrize(("name", "package"), [("cute", "cutlass.cute"), ("docc", "docc.torch")])
def test_the_examples_of_the_other_compilers_print_what_their_pages_show(project, name, package):
    if not is_installed(package):
        pytest.skip(f"needs the extra {name}")
    run = run_examples(project, name, DOCC_BACKEND_COMPILER="g++", DOCC_TMP=str(project.path / "tmp"))
    assert run.outcomes == {"failed": 2} | ({"passed": 3} if name == "docc" else {})
    assert [line for line in shown(f"docs/{name}.md").splitlines() if line.removesuffix("...") not in run.output] == []


def test_each_command_that_names_an_example_is_really_run():
    def options(args):
        return [word for word in args if not word.startswith("examples")]

    # A `text` block is output, which the tests above compare.
    named = [args for args in commands("pytest", ("", "sh", "yaml")) if options(args) != list(args)]
    assert len(named) >= 3
    for args in named:
        assert any({*args} <= {*ran} and options(args) == options(ran) for ran in (*RUNS.values(), EXAMPLE_RUN)), args


@pytest.fixture
def read(pytester, monkeypatch):
    """Puts a command line through pytest's parser and our modes and settings, as if every package were installed."""
    monkeypatch.setenv("PYTEST_DISABLE_PLUGIN_AUTOLOAD", "1")
    monkeypatch.setattr(plans, "is_installed", lambda name: True)
    (pytester.mkdir("before") / "bin").mkdir()
    (pytester.path / "before/bin/python").symlink_to(sys.executable)
    monkeypatch.chdir(pytester.mkdir("project"))
    plugins = ("-ppytest_gpudebug.plugin", "-pxdist.plugin", "--assert=plain", "--capture=no")
    return lambda *args: settings.read(pytester.parseconfig(*plugins, *args))


@contextlib.contextmanager
def citing(page, what):
    try:
        yield
    except (pytest.UsageError, SystemExit) as error:
        pytest.fail(f"{page}: {what}: {error}", pytrace=False)


def test_every_pytest_command_is_accepted(read):
    found = commands("pytest")
    for example in ROOT.glob("examples/**/test_*.py"):
        for rest in re.findall(
            r"pytest (examples/.*?)(?:  |$)", ast.get_docstring(ast.parse(example.read_text())), re.M
        ):
            found[tuple(shlex.split(rest))] = example.name
    assert len(found) >= 40
    for args, page in found.items():
        with citing(page, shlex.join(args)):
            read(*(word for word in args if not word.startswith("examples")))
        assert all((ROOT / word.partition("::")[0]).exists() for word in args if word.startswith("examples")), page


def test_every_option_in_the_text_is_accepted(read):
    values = {"MODE[,MODE]": "auto", "NAME[,NAME]": "none", "NAME=VALUE": "seed=1", "SECONDS": "1", "PATH": "../before"}
    values |= {"KIND": "copy", "WHAT[,WHAT]": "network"}
    found = {span: page for page in PAGES for span in spans(page) if span.startswith(("--gpudebug", "--target"))}
    assert len(found) >= 15
    for span, page in found.items():
        args = shlex.split(re.sub(r"[A-Z][][A-Z,=]+$", lambda match: values.get(match[0], match[0]), span))
        # An option or a setting that is only named gets a value.
        args[-1] += "1" * args[-1].endswith("=")
        if len(args) == 1 and "=" not in span and span != "--gpudebug":
            args += [{"python": "../before", "target": "none", "set": "seed=1"}.get(span.rpartition("-")[2], "1")]
        with citing(page, span):
            read(*args)


def test_every_marker_is_accepted(read):
    chosen = read()
    found = {
        call: page
        for page in PAGES
        for code in (*blocks(page, "python"), *spans(page))
        for call in re.findall(r"^(?:@pytest\.mark\.)?(gpudebug\([^*\n]*\))", code, re.MULTILINE)
        if "SECONDS" not in call
    }
    assert len(found) >= 9
    for call, page in found.items():
        mark = eval(call, {"gpudebug": pytest.mark.gpudebug})
        with citing(page, call):
            chosen.catalogue.add(chosen.plan, mark.args, mark.kwargs, "the marker")


def test_every_gpudebug_command_is_accepted(capsys):
    found, whole = commands("gpudebug"), commands("gpudebug", inline=False)
    assert {args[0] for args in found} >= {"show", "diff", "merge", "recheck", "memory", "doctor"}
    for args, page in found.items():
        # The text may name a command without its operands.
        with pytest.raises(SystemExit, match="0"):
            cli.main([args[0], "--help"])
        known = re.findall(r"-[-\w]+", capsys.readouterr().out)
        assert {word for each in args if (word := each.strip("[]")).startswith("-")} <= {*known}, (page, args)
        if args in whole:
            with citing(page, shlex.join(args)):
                cli._parser().parse_args(args)


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("table", ["tool.pytest", "tool.pytest.ini_options"])
@pytest.mark.parametrize("form", ['["{}", "{}"]', '"{},{}"'], ids=["list", "string"])
def test_the_references_pyproject_is_read_with_lists_or_strings(read, table, form):
    if table == "tool.pytest" and pytest.version_tuple < (9,):
        pytest.skip("pytest 9 added the table")
    [text] = blocks("docs/reference.md", "toml")
    text = text.replace("tool.pytest", table).replace('["auto", "deterministic"]', form.format("auto", "deterministic"))
    Path("pyproject.toml").write_text(f"{text}gpudebug_target = {form.format('none', 'openmp')}")
    plan = read().plan
    assert list(plan.modes) == ["auto", "deterministic", "docc"]
    assert [plan.settings[name] for name in ("seed", "timeout", "target")] == [3, 120, ("none", "openmp")]
    assert list(read("-o", "gpudebug=nan").plan.modes) == ["deterministic", "nan", "docc"]


def test_every_extra_exists():
    extras = {extra for text in PAGES.values() for extra in re.findall(r"pip install '[^']*\[(\w+)\]'", text)}
    assert extras
    assert extras <= set(re.findall(r"^(\w+) = \[", (ROOT / "pyproject.toml").read_text(), re.MULTILINE))


def test_every_link_has_its_file_and_heading_and_the_readme_links_every_page():
    def anchors(file):
        headings = re.findall(r"^#+ (.*)", BLOCK.sub("", file.read_text(encoding="utf-8")), re.MULTILINE)
        return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}

    broken = []
    for page in (*PAGES, "CHANGELOG.md"):
        for link in re.findall(r"\]\((?!https?:)([^)]+)\)", BLOCK.sub("", (ROOT / page).read_text(encoding="utf-8"))):
            path, _, anchor = link.partition("#")
            file = (ROOT / page).parent / path if path else ROOT / page
            if not file.exists() or (anchor and anchor not in anchors(file)):
                broken.append(f"{page}: {link}")
    assert broken == []
    assert [page for page in PAGES if f"]({page})" not in PAGES["README.md"]] == ["README.md"]


def test_the_docs_list_every_mode_setting_fixture_and_option(pytester):
    reference = "".join(text for page, text in PAGES.items() if page != "README.md")
    declared = [name for mode in BUILT_IN for name in (mode.name, mode.fixture or mode.name, *mode.settings)]
    options = set(re.findall(r"--gpudebug-\w+", pytester.runpytest_inprocess("--help", "-pno:asyncio").stdout.str()))
    assert len(options) >= 3
    assert [name for name in (*options, *declared) if f"`{name}" not in reference] == []

"""What a CI job shows of a red run: the step's summary, annotations, JUnit and pytest-html."""

import html
import json
import re
from urllib.parse import unquote
from xml.etree import ElementTree

import pytest

SUITE = r"""
    import pytest
    def test_passes(): pass
    @pytest.mark.parametrize("x", ["<b>|`::é ##[warning]x"])
    def test_odd(x, gpudebug):
        gpudebug.attach("a b#.txt", "mine")
        raise ValueError("100% \x1b[31m\x00\udc80 ``` <script>")  # guilty
    @pytest.mark.gpudebug("off")
    def test_unwatched(): assert 0
"""
NOTES = r'def pytest_gpudebug_failure(evidence): evidence.note("first\n  ::add-mask::x\n```\n</details>")'
GITHUB = {"GITHUB_ACTIONS": "true", "GITHUB_STEP_SUMMARY": "step.md"}
QUICK = ("--gpudebug=auto", "--gpudebug-budget=0.001", "-pno:asyncio")


def commands(run):
    return [line for line in run.output.splitlines() if line.lstrip().startswith("::")]


def outside_code(markdown):
    return re.sub(r"(?<![`\\])(`+)(?!`).*?(?<!`)\1(?!`)", "", markdown, flags=re.DOTALL)


@pytest.fixture(scope="module")
def red(new_project, workers):
    project = new_project().enable_all_plugins()
    # xdist itself cannot send a lone surrogate.
    project.write("test_a.py", SUITE.replace(r"\udc80", r"\\udc80") if workers else SUITE)
    project.write("conftest.py", NOTES)
    project.write("step.md", "earlier")
    family = "xunit1" if workers else "xunit2"
    # With -p, the two plugins end the session in the other order.
    args = (*workers, f"-ojunit_family={family}", *(["-phtml"] if workers else []), "--tb=line", "-rN")
    variables = {**GITHUB, "GITHUB_WORKSPACE": str(project.path.parent), "CI_PROJECT_DIR": str(project.path.parent)}
    run = project.run(
        "--gpudebug=auto", "-pno:asyncio", "--junitxml=out.xml", "--html=web/out.html", *args, **variables
    )
    return project, run, run.record["tests"][0], family


def test_the_steps_summary_gets_the_verdict_once_and_markup_stays_text(red):
    project, run, entry, _ = red
    step = project.read("step.md")
    assert step.startswith("earlier\n\n")
    for markdown in (step, project.read("gpudebug-report/summary.md")):
        assert markdown.count("## gpudebug: 2 failed, 1 passed") == 1
        assert entry["summary"] in markdown
        assert "- `test_a.py::test_unwatched`" in markdown
        assert r"\x00\udc80 ``` <script>" in markdown
        assert not re.search(r"<script|<b>|</details|`", outside_code(markdown))
    assert "could not" not in run.output


def test_the_one_workflow_command_is_an_annotation_on_the_guilty_line(red):
    project, run, _, _ = red
    [command] = commands(run)
    properties, message = re.fullmatch("::error ([^:]*)::(.*)", command).groups()
    found = dict(each.split("=", 1) for each in properties.split(","))
    assert (found["file"], int(found["line"])) == (
        f"{project.path.name}/test_a.py",
        project.line("test_a.py", "guilty"),
    )
    assert found["title"].startswith("gpudebug%3A [not_compiler]")
    assert "100%25 " in message
    assert "%0A  again: pytest" in message
    assert "##[" not in run.output
    assert "\\::add-mask::x" in run.output


def test_junit_has_properties_where_its_family_allows_them_and_attachments(red):
    project, _, entry, family = red
    suite = ElementTree.parse(project.path / "out.xml").find("testsuite")
    [case] = [each for each in suite.iter("testcase") if each.get("name").startswith("test_odd")]
    holder, other, end = (suite, case, f":{entry['nodeid']}") if family == "xunit2" else (case, suite, "")
    found = {each.get("name").removesuffix(end): each.get("value") for each in holder.findall("properties/property")}
    assert other.find("properties") is None
    assert [found[f"gpudebug.{name}"] for name in ("cause", "file", "group")] == [
        "not_compiler",
        "test_a.py",
        entry["group"],
    ]
    assert sorted(found["gpudebug.artifacts"].split("\n")) == sorted(f"gpudebug-report/{x}" for x in entry["artifacts"])
    attached = re.findall(r"^\[\[ATTACHMENT\|(.*)\]\]$", case.find("system-out").text, re.MULTILINE)
    assert [(project.path.parent / path).is_file() for path in attached] == [True] * len(entry["artifacts"])


def test_pytest_html_has_the_verdict_and_links_that_work(red):
    project, _, entry, _ = red
    tests = json.loads(html.unescape(re.search(r'data-jsonblob="(.*?)"', project.read("web/out.html"))[1]))["tests"]
    [row] = tests[entry["nodeid"]]
    assert "gpudebug: [not_compiler]" in row["log"]
    assert "<script>" not in row["log"]
    links = [html.unescape(link).partition("#") for link in re.findall('href="(.*?)"', row["resultsTableRow"][-1])]
    assert [(project.path / "web" / unquote(path)).is_file() for path, _, _ in links] == [True] * len(links)
    assert len(links) == 1 + len(entry["artifacts"])
    assert (links[0][0], unquote(links[0][2])) == ("../gpudebug-report/index.html", f"test={entry['nodeid']}")


def test_githubs_limits_are_kept(project):
    project.write("test_a.py", "".join(f"def test_{n}(): raise ValueError('x' * 9000)\n" for n in range(14)))
    project.write("step.md", "x" * (2**20 - 2500))
    run = project.run(*QUICK, "--no-summary", **GITHUB)
    assert len(commands(run)) == 10
    assert (project.path / "step.md").stat().st_size <= 2**20
    assert "test_a.py::test_0" in project.read("step.md")
    assert project.read("step.md").endswith("`gpudebug show` prints all of it.\n")
    assert "test_a.py::test_13" in project.read("gpudebug-report/summary.md")


def test_nothing_is_shown_when_the_plugin_is_off(project):
    project.write("pytest.ini", "[pytest]\ngpudebug = auto\ngpudebug_baseline = old")
    project.write("test_a.py", "def test_a(): assert 0")
    run = project.run("--gpudebug=off", "--junitxml=out.xml", **GITHUB)
    assert (commands(run), run.record, (project.path / "step.md").exists()) == ([], None, False)
    assert "gpudebug" not in project.read("out.xml")

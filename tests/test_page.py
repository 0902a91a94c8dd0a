"""The HTML report, driven in a real browser from a file."""

import math
import re
import shutil

import pytest

from pytest_gpudebug.report import folder as folders
from pytest_gpudebug.report import page, page_evidence, picture, record

HOSTILE = "</script><img src=x onerror=alert(1)><!-- &amp; \x1b[31m\x00\udc80\u202e 日本😀 %41 #&=()"
AS_SHOWN = "</script><img src=x onerror=alert(1)><!-- &amp; \\x1b[31m\\x00\\udc80\\u202e 日本😀 %41 #&=()"
PICTURE = picture.png([[0, 0.5], [1, math.inf]])
RUNS_A_SCRIPT = "<script>parent.document.title = 'ran'</script>"
LOG1P = {"subsystem": "lowerings", "op": "aten.log1p", "file": "model.py", "line": 9, "source": "    y = x.log1p()"}
SUITE = """
    import pytest, torch
    kept = []
    @pytest.mark.gpudebug("memory", max_leak="1KiB")
    def test_leaks():
        kept.append(torch.ones(2**16))
    def test_passes(): pass
"""


def entry(folder, name, files=(), culprit=(), **more):
    """With only the keys of release 0.1, unless more are given."""
    evidence = "tests/" + re.sub(r"[^a-z0-9]+", "-", name)
    for file, data in dict(files).items():
        (folder / evidence / file).parent.mkdir(parents=True, exist_ok=True)
        (folder / evidence / file).write_bytes(data if isinstance(data, bytes) else data.encode(errors="surrogatepass"))
    return {
        "nodeid": f"t.py::{name}",
        "outcome": "failed",
        "symptom": "assertion",
        "failure": "AssertionError: not close",
        "cause": "inductor",
        "summary": "Inductor miscompiles aten.log1p",
        "culprit": {**dict.fromkeys((*LOG1P, "test", "module")), **dict(culprit)},
        "ladder": {},
        "confirmed": None,
        "workaround": None,
        "notes": [],
        "trials": [],
        "evidence": evidence,
        "artifacts": [f"{evidence}/{file}" for file in dict(files)],
        "rerun": f"pytest t.py::{name}",
        **more,
    }


def write(folder, entries, results=(), **more):
    results = {each["nodeid"]: each["outcome"] for each in entries} | dict(results)
    return save(folder, record.whole(entries, results, {"torch": "2.13.0"}, {"seconds": 3}) | more)


def save(folder, whole):
    (folder / page.NAME).write_text(page.render(whole, folder), encoding="utf-8")
    return folder


@pytest.fixture(scope="module")
def report(tmp_path_factory):
    folder = tmp_path_factory.mktemp("report") / "as written"
    files = {
        "failure.txt": "E   AssertionError: not close\n",
        "graph-0.txt": "a = x + 1\n\nb = torch.log1p(a)\n",
        "generated-0.txt": "def call(args): ...\n",
        "generated.diff": "-before\n+after\n",
        "mismatch.png": PICTURE,
        "mismatch.pt": b"\x80\x00",
        "repro.py": "import torch\n",
        "stacks.txt": 'File "model.py", line 9 in forward\n',
        "cute/1-add/kernels.ptx": ".version 8.0\n",
        "trial-02.txt": "what the second trial printed\n",
    }
    trial = {"switches": "as written", "outcome": "fail", "detail": "boom", "graphs": 1, "seconds": 0.5}
    head = {
        "basis": "diagnosed",
        "ladder": {"inductor": "fail", "eager": "pass"},
        "trials": [{**trial, "outcome": "pass", "detail": None}, trial],
        "excerpt": {"file": "model.py", "line": 9, "first": 8, "lines": ["def f(x):", LOG1P["source"], "    return y"]},
        "facts": {"elsewhere": {"summary": "passes on torch 2.14.1"}, "mismatches": [{"largest": math.nan}]},
        "bisect": "git bisect run pytest",
        "shard": "gpu-1",
    }
    entries = [
        entry(folder, "victim", culprit={"test": "t.py::head"}, cause="order", summary="after head", shard="gpu-2"),
        entry(folder, "second", culprit=LOG1P, basis="confirmed", like="t.py::head"),
        entry(folder, "head", files, LOG1P, **head),
        *(entry(folder, f"alike[{n}]", culprit=LOG1P, basis="matched", like="t.py::head") for n in range(5)),
        entry(folder, "crashes", symptom="crash", cause="not_compiler", summary="dies uncompiled", failure="SIGSEGV"),
    ]
    baseline = {
        "new": ["t.py::crashes"],
        "fixed": ["t.py::mended"],
        "unchanged": [],
        "gone": ["t.py::removed"],
        "growth": [{"nodeid": "t.py::mended", "what": "peak", "old": 1, "new": 2, "text": "the peak doubled"}],
        "changes": [{"what": "torch", "old": "2.12.1", "new": "2.13.0"}],
        "is_regression": True,
    }
    shards = [{"name": f"gpu-{n}", "run": {}, "environment": {"torch": f"build {n}"}} for n in (1, 2)]
    results = {"t.py::mended": "passed", "t.py::needs_gpu": "skipped", "t.py::unwatched": "error"}
    return write(folder, entries, results, baseline=baseline, shards=shards).rename(folder.with_name("moved #1"))


@pytest.fixture(scope="module")
def browser():
    api = pytest.importorskip("playwright.sync_api")
    if not (chromium := shutil.which("chromium") or shutil.which("chromium-browser")):
        pytest.skip("needs chromium on PATH")
    with api.sync_playwright() as driver:
        yield driver.chromium.launch(executable_path=chromium, args=["--disable-gpu", "--disable-quic"])


@pytest.fixture(scope="module")
def shared_tab(browser):
    """A new tab for each test would take most of the time."""
    tab, problems = browser.new_context(permissions=["clipboard-read", "clipboard-write"]).new_page(), []
    tab.set_default_timeout(15_000)
    tab.on("console", lambda message: message.type == "error" and problems.append(message.text))
    tab.on("pageerror", lambda error: problems.append(error.stack))
    tab.on("dialog", lambda dialog: (problems.append("a dialog"), dialog.dismiss()))
    tab.on("request", lambda request: request.url.startswith(("file:", "data:")) or problems.append(request.url))
    return tab, problems


@pytest.fixture
def visit(shared_tab):
    """Opens a report. Any error in the console and any request to a network fails the test."""
    tab, problems = shared_tab

    def visit(folder, name=None, width=1280):
        tab.goto("about:blank")
        tab.set_viewport_size({"width": width, "height": 720})
        tab.goto((folder / page.NAME).as_uri() + (page.fragment(f"t.py::{name}") if name else ""))
        return tab

    visit.problems = problems
    problems.clear()
    yield visit
    assert problems == []


def texts(tab, selector):
    return tab.locator(selector).all_text_contents()


def rows(tab):
    return [text.removeprefix("t.py::") for text in texts(tab, ".row .id")]


def opened(tab):
    return "".join(texts(tab, "#test h1")).removeprefix("t.py::")


def section(title, selector=""):
    return f"#test section[aria-label='{title}'] {selector}"


def test_groups_come_first_with_victims_under_the_guilty_test(visit, report):
    tab = visit(report)
    assert texts(tab, "#headline h1") == ["10 failures, 9 of them in 3 groups"]
    assert rows(tab) == ["head", "second", "alike[0]", "victim", "crashes", "unwatched", "mended", "needs_gpu"]
    assert texts(tab, ".under h2") == ["after head"]
    assert texts(tab, ".about .badge")[:4] == ["inductor", "1 diagnosed", "1 confirmed", "5 only matched"]
    tab.click("#list .more")
    assert (rows(tab)[6], texts(tab, ".row:focus .id")) == ("alike[4]", ["t.py::alike[1]"])


def test_search_finds_tests_of_any_outcome_and_outlasts_a_reload(visit, report):
    tab = visit(report)
    for words, found in {"sigsegv": ["crashes"], "NEEDS": ["needs_gpu"], "log1p -alike": ["head", "second"]}.items():
        tab.fill("#search", words)
        assert rows(tab) == found
    tab.reload()
    assert (tab.input_value("#search"), rows(tab)) == ("log1p -alike", ["head", "second"])
    tab.fill("#search", "nothing has this")
    assert "No test fits" in tab.inner_text("#list")


def test_filters_combine(visit, report):
    tab = visit(report)
    tab.select_option("[aria-label=basis]", label="confirmed (1)")
    assert rows(tab) == ["second"]
    tab.click("#filters button:has-text('new')")
    assert rows(tab) == []
    tab.select_option("[aria-label=basis]", index=0)
    assert (rows(tab), texts(tab, ".row .badge")) == (["crashes"], ["new"])
    tab.click("text=Clear the filters")
    tab.select_option("[aria-label=shard]", label="gpu-2 (1)")
    assert rows(tab) == ["victim"]


def test_a_link_opens_one_test_with_its_evidence_in_a_moved_folder(visit, report):
    tab = visit(report, "head")
    assert texts(tab, ".ladder strong") == ["FAIL", "pass"]
    assert texts(tab, section("Source", ".marked")) == [LOG1P["source"]]
    assert texts(tab, section("Graphs", ".marked")) == ["b = torch.log1p(a)"]
    assert texts(tab, section("Stacks", ".marked")) == ['File "model.py", line 9 in forward']
    assert texts(tab, section("Generated code", ".added")) == ["+after"]
    assert texts(tab, section("Reproducer", ".line")) == ["import torch"]
    assert texts(tab, section("CuTe", ".line")) == [".version 8.0"]
    assert tab.evaluate("document.querySelector('#test img').naturalWidth") == 64
    assert [text in tab.inner_text("#test") for text in ("passes on torch 2.14.1", "build 1")] == [True, True]
    links = tab.locator(section("Files", "a")).evaluate_all("links => links.map(link => link.href)")
    assert sorted(links) == sorted(file.as_uri() for file in (report / "tests/head").rglob("*.*"))
    tab.click("summary:has-text('boom')")
    assert tab.inner_text(section("Trials", ".line")) == "what the second trial printed"
    tab.click("button:has-text('generated-0.txt')")
    assert texts(tab, section("Generated code", ".line")) == ["def call(args): ..."]
    tab.click("[aria-label='Copy the bisect command']")
    assert tab.evaluate("navigator.clipboard.readText()") == "git bisect run pytest"


def test_a_matched_test_says_so_and_leads_to_the_diagnosed_one(visit, report):
    tab = visit(report, "alike[4]")
    assert texts(tab, ".row[aria-current] .id") == ["t.py::alike[4]"]
    assert tab.inner_text("#test .notice").startswith("Not tested")
    tab.click("#test .notice a")
    assert (opened(tab), tab.url.endswith(page.fragment("t.py::head"))) == ("head", True)
    tab.go_back()
    assert tab.inner_text("#test h1:has-text('alike')") == "t.py::alike[4]"


def test_the_keyboard_is_enough(visit, report):
    tab, seen = visit(report), []
    for key in ("j", "j", "k", "n", "n", "p", "Escape", "Enter"):
        tab.keyboard.press(key)
        seen.append(opened(tab))
    assert seen == ["head", "second", "head", "victim", "crashes", "victim", "", "victim"]
    tab.keyboard.type("/unwatched\n")
    assert (opened(tab), "has no diagnosis" in tab.inner_text("#test")) == ("unwatched", True)
    for key in ("Escape", "Escape", "j", "c", "?"):
        tab.keyboard.press(key)
    assert (tab.evaluate("navigator.clipboard.readText()"), tab.is_visible("#help")) == ("pytest t.py::head", True)


def test_the_theme_follows_the_system_until_it_is_switched(visit, report):
    def is_dark():
        return int(re.search(r"\d+", tab.evaluate("getComputedStyle(document.body).backgroundColor"))[0]) < 128

    tab = visit(report)
    assert not is_dark()
    tab.emulate_media(color_scheme="dark")
    assert is_dark()
    tab.keyboard.press("t")
    tab.reload()
    assert not is_dark()
    tab.click("#theme")
    assert is_dark()


def test_a_narrow_screen_shows_one_pane_and_does_not_scroll_sideways(visit, report):
    tab = visit(report, "head", width=380)
    assert not tab.is_visible("#list")
    assert tab.evaluate("['html', '#test'].map(each => document.querySelector(each).scrollWidth)") == [380, 380]


def test_the_baseline_has_a_section(visit, report):
    tab = visit(report)
    assert texts(tab, "#headline .badge") == ["regression"]
    assert texts(tab, "#baseline td") == ["t.py::mended", "the peak doubled", "torch", "2.12.1", "2.13.0"]
    tab.click("summary:has-text('did not run')")
    assert tab.inner_text("#baseline details[open] .id") == "t.py::removed"


def test_hostile_text_stays_text(visit, tmp_path):
    culprit = dict.fromkeys(("op", "file", "source"), HOSTILE) | {"line": 1}
    texts_of_it = dict.fromkeys(("summary", "failure", "cause", "confirmed", "workaround", "rerun"), HOSTILE)
    files = {"failure.txt": HOSTILE, "a <b> #?%41.txt": "named oddly"}
    hostile = entry(tmp_path, HOSTILE, files, culprit, notes=[HOSTILE], facts={HOSTILE: [HOSTILE]}, **texts_of_it)
    tab = visit(write(tmp_path, [hostile]), HOSTILE)
    assert (opened(tab), texts(tab, ".notes li"), tab.locator("img").count()) == (AS_SHOWN, [AS_SHOWN], 0)
    assert texts(tab, section("Traceback", ".line")) == [AS_SHOWN.replace("\\udc80", "\\xed\\xb2\\x80")]
    assert tab.get_attribute(".row", "href") == page.fragment(hostile["nodeid"])
    assert re.fullmatch(r"#test=[\w.~/:%-]+", page.fragment(hostile["nodeid"]), re.ASCII)
    tab.fill("#search", "日本😀 \\x00")
    assert rows(tab) == [AS_SHOWN]
    tab.goto(tab.locator(section("More evidence", "a")).evaluate("link => link.href"))
    assert tab.inner_text("body") == "named oddly"


def test_no_script_of_an_attached_page_runs(visit, tmp_path):
    files = {"memory.html": f"{page.START}<p>drawn</p>{RUNS_A_SCRIPT}", "memory-2.html": RUNS_A_SCRIPT}
    tab = visit(write(tmp_path, [entry(tmp_path, "a", files)]), "a")
    assert tab.frame_locator("iframe").locator("p").inner_text() == "drawn"
    assert tab.title() == "t.py::a · gpudebug"
    assert texts(tab, section("Files", "td .soft")) == ["in this page", "only linked"]
    visit.problems[:] = [text for text in visit.problems if "Blocked script execution" not in text]


def test_an_old_record_is_shown_whole(visit, tmp_path):
    entries = [entry(tmp_path, name, {"failure.txt": "E   old"}, LOG1P, ladder={"inductor": "fail"}) for name in "ab"]
    old = {"version": 1, "environment": {"torch": "2.11.0"}, "tests": entries, "groups": [{"nodeids": ["t.py::a"]}]}
    tab = visit(save(tmp_path, old), "b")
    assert texts(tab, "#headline h1") == ["2 failures in 1 group"]
    assert texts(tab, "#test h2") == ["Ladder", "Source", "Traceback", "Files", "Environment"]
    assert not re.search("undefined|null|NaN", tab.text_content("main"))


def test_a_test_that_two_shards_ran_shows_either_entry(visit, tmp_path):
    graphs = {f"graph-{number}.txt": f"graph {number}" for number in range(9)}
    entries = [entry(tmp_path, "a", graphs, LOG1P, shard=shard, notes=[f"seen on {shard}"]) for shard in ("x", "y")]
    tab = visit(write(tmp_path, entries), "a")
    assert (rows(tab), texts(tab, ".notes li")) == (["a"], ["seen on x"])
    tab.click("button:has-text('y: failed')")
    tab.select_option(section("Graphs", "select"), label="graph-8.txt")
    assert (texts(tab, ".notes li"), texts(tab, section("Graphs", ".line"))) == (["seen on y"], ["graph 8"])


@pytest.mark.parametrize("unfinished", [True, {"counts": {"passed": 2}, "running": ["t.py::hangs"]}])
def test_a_killed_run_says_so(visit, tmp_path, unfinished):
    tab = visit(write(tmp_path, [], unfinished=unfinished), "absent")
    assert "No failures so farThe run was killed" in "".join(texts(tab, "#headline :is(h1, .notice)"))
    assert ("It was in t.py::hangs" in tab.text_content("#headline")) == (unfinished is not True)
    assert texts(tab, "#test .notice") == ["This report has no such test."]


def test_evidence_over_the_limits_is_cut_or_loaded_from_the_folder(visit, tmp_path, monkeypatch):
    monkeypatch.setattr(page_evidence, "MOST_BYTES", page_evidence.MOST_BYTES_PER_TEXT)
    long = "".join(f"line {number} {'.' * 200}\n" for number in range(1000))
    member = entry(tmp_path, "member", {"failure.txt": "of the member", "mismatch.png": PICTURE}, LOG1P)
    head = entry(tmp_path, "head", {"failure.txt": long}, LOG1P, basis="diagnosed")
    tab = visit(write(tmp_path, [member, head]), "head")
    shown = [line.split()[1] for line in texts(tab, section("Traceback", ".line"))]
    assert (shown[0], shown[-1], "500" in shown, len(texts(tab, ".gap"))) == ("0", "999", False, 1)
    tab = visit(tmp_path, "member")
    assert tab.evaluate("document.querySelector('#test img').naturalWidth") == 64
    assert "only linked" in tab.inner_text(section("Traceback"))
    tab.click("text=Load it from the report folder")
    assert tab.frame_locator("iframe").locator("pre").inner_text() == "of the member"


def test_nothing_outside_the_folder_is_read(tmp_path):
    (tmp_path / "outside.txt").write_text("not for the page")
    folder = tmp_path / "report"
    own = entry(folder, "a", {"failure.txt": "for the page"})
    (folder / "link.txt").symlink_to(tmp_path / "outside.txt")
    (folder / "up").symlink_to(tmp_path)
    own["artifacts"] += ["../outside.txt", str(tmp_path / "outside.txt"), "link.txt", "up/outside.txt", "gone.txt"]
    own["artifacts"] += ["nul\0.txt", "\ud800.txt", "tests"]
    text = page.render({"tests": [own]}, folder)
    assert text.startswith(page.START)
    assert ('"for the page"' in text, "not for the page" in text) == (True, False)


def test_a_large_run_draws_little_and_still_reaches_its_last_test(visit, tmp_path):
    entries = [entry(tmp_path, f"fails[{number}]") for number in range(1000)]
    tab = visit(write(tmp_path, entries, {f"t.py::passes[{n}]": "passed" for n in range(9000)}), "fails[998]")
    tab.keyboard.press("j")
    assert (opened(tab), len(rows(tab)) < 60) == ("fails[999]", True)
    tab.fill("#search", "passes[8999]")
    assert rows(tab) == ["passes[8999]"]


def test_a_real_run_shows_its_memory_timeline(visit, project):
    project.write("t.py", SUITE)
    run = project.run("t.py")
    tab = visit(save(run.folder, folders.read(run.folder)), "test_leaks")
    assert texts(tab, section("Source", ".marked")) == ["    kept.append(torch.ones(2**16))"]
    timeline = tab.frame_locator("iframe").locator("svg").first
    assert "peak: 256 KiB" in timeline.text_content()
    # Its style sheet got past the page's policy.
    assert timeline.evaluate("chart => getComputedStyle(chart).display") == "block"

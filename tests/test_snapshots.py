"""`gpudebug memory`, and the analysis of snapshots."""

import collections
import json
import os
import pickle
import re
import subprocess
import sys
import zipfile
from html.parser import HTMLParser
from pathlib import Path

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from pytest_gpudebug import cli, memory
from pytest_gpudebug.memory import page, snapshots, timeline
from pytest_gpudebug.modes import declaration

RECORDED = json.loads((Path(__file__).parent / "recorded/oom-snapshot.json").read_text())
# Other people's recordings, which may lie beside the checkout.
OTHERS = Path(__file__).parents[2] / "shared/snapshots"
NAMES = ("legacy_format", "no_history", "python_frames_windows", "training_cpp_frames")
quick = settings(derandomize=True, max_examples=150, deadline=None, database=None)


@pytest.fixture
def analyse(tmp_path, capsys):
    def run(data, *args):
        (tmp_path / "s.pickle").write_bytes(data if isinstance(data, bytes) else pickle.dumps(data))
        status = cli.main(["memory", str(tmp_path / "s.pickle"), *map(str, args)])
        return status, "".join(capsys.readouterr())

    return run


class Page(HTMLParser):
    def __init__(self, html):
        super().__init__()
        self.tags, self.attributes, self.text = collections.Counter(), set(), ""
        self.feed(html)

    def handle_starttag(self, tag, attrs):
        self.tags[tag] += 1
        self.attributes |= {name for name, _ in attrs}

    def handle_data(self, data):
        self.text += data


@pytest.mark.parametrize("name", [None, *NAMES])
def test_totals_equal_those_of_torchs_own_summary(name, analyse, monkeypatch, tmp_path):
    from torch.cuda import _memory_viz

    if name and not OTHERS.exists():
        pytest.skip("these recordings are not part of the project")
    snapshot = memory.load(OTHERS / f"{name}.pickle") if name else RECORDED
    monkeypatch.setattr(_memory_viz, "_format_size", str)
    theirs = re.search(
        r"segments: (\d+)\ntotal_reserved: (\d+)\ntotal_allocated: (\d+)\ntotal_free: (\d+) \(([\d.]+)% internal",
        _memory_viz.segsum(snapshot),
    )
    status, output = analyse(snapshot, "--json", "--html", tmp_path / "page.html")
    ours = json.loads(output)["cuda:0"]
    free = ours["rounding"] + ours["cached"]
    assert (status, *map(int, theirs.groups()[:4])) == (0, ours["segments"], ours["reserved"], ours["allocated"], free)
    assert f"{100 * ours['rounding'] / free:.1f}" == theirs[5]
    assert sum(each["bytes"] for each in ours["holders"]) == ours["allocated"]
    assert Page((tmp_path / "page.html").read_text()).tags["rect"] > 1
    assert memory.load(memory.write(tmp_path, snapshot)[-1]) == snapshot


def test_a_real_shortage_shows_its_sites_its_peak_and_its_failure(analyse, tmp_path):
    status, output = analyse(RECORDED, "-o", tmp_path / "page.html")
    assert status == 0
    pytest.LineMatcher(output.splitlines()).fnmatch_lines(
        [
            "cuda:0: 245 MiB allocated, * 246 MiB reserved in 15 segments*",
            "a request for 16 MiB failed",
            "*241 MiB  15 blocks: oom.py:8 in <module>",
        ]
    )
    shown = Page((tmp_path / "page.html").read_text())
    assert "no room for 16 MiB" in shown.text
    assert "peak: 245 MiB" in shown.text
    assert shown.tags["svg"] == 2


def test_the_page_loads_nothing_and_names_stay_text(analyse, tmp_path):
    name = '<script src="x">\x1b[2J\ud800</svg>'
    frames = [{"filename": f"{name}.py", "line": 1, "name": name}]
    snapshot = snapshots.of_blocks([snapshots.Block("cuda:1", 512, 512, frames)])
    snapshot["device_traces"] = [[], [{"action": "alloc", "addr": 512, "size": 512, "frames": frames}]]
    status, output = analyse(snapshot, "--html", tmp_path / "page.html")
    shown = Page((tmp_path / "page.html").read_text())
    assert (status, output.count("\x1b"), output[:6]) == (0, 0, "cuda:1")
    assert '<script src="x">\\x1b[2J\\ud800' in shown.text
    assert not {"script", "link", "img"} & shown.tags.keys()
    assert not {"src", "href"} & shown.attributes


class Trap:
    def __reduce__(self):
        return os.mkdir, ("ran",)


def changed(change):
    snapshot = json.loads(json.dumps(RECORDED))
    change(snapshot)
    return snapshot


REFUSED = {
    "it is empty": b"",
    "it is no pickle": b'{"segments": []}',
    "damaged or cut short": pickle.dumps(RECORDED)[:5000],
    "mkdir, which was not loaded": pickle.dumps({"segments": [Trap()]}),
    "no list of segments": {"weights": [1.0]},
    "a part lacks 'blocks'": changed(lambda s: s["segments"][0].pop("blocks")),
    "a part lacks 'size'": changed(lambda s: s["device_traces"][0][1].pop("size")),
    "do not add up": changed(lambda s: s["segments"][0].update(total_size=1)),
    "more than 20,000,000 blocks": {"segments": [{"blocks": [{}] * 10**4}] * 10**4},
    # This asks for a table of 2**33 pointers.
    "cut short: MemoryError": b"\x80\x02}r\xff\xff\xff\xff.",
}


@pytest.mark.parametrize("reason", REFUSED)
def test_a_damaged_or_foreign_file_is_refused_with_the_reason(reason, analyse, tmp_path, monkeypatch):
    if "MemoryError" in reason and (sys.platform != "linux" or sys.version_info >= (3, 15)):
        pytest.skip("the table cannot be bounded, or is not made")
    monkeypatch.chdir(tmp_path)
    status, output = analyse(REFUSED[reason], "--html", "page.html")
    assert (status, os.listdir()) == (2, ["s.pickle"])
    assert re.fullmatch(f"gpudebug: cannot analyse .*s.pickle: .*{reason}.*\n", output)


def test_a_checkpoint_an_oversized_file_and_a_missing_one_are_refused(tmp_path, capsys):
    with zipfile.ZipFile(tmp_path / "model.pt", "w") as archive:
        archive.writestr("data.pkl", "")
    with (tmp_path / "large").open("wb") as file:
        file.truncate(2**31)
    assert [cli.main(["memory", str(tmp_path / name)]) for name in ("model.pt", "large", "none", ".")] == [2] * 4
    pytest.LineMatcher(capsys.readouterr().err.splitlines()).fnmatch_lines(
        ["*as torch.save writes", "*it has 2 GiB, and the limit is 1 GiB", "*none: No such file*", "*Is a directory"]
    )


def test_the_page_replaces_only_a_page_of_ours(analyse, tmp_path):
    (tmp_path / "notes.html").write_text("mine")
    targets = ("page.html", "page.html", "notes.html", "s.pickle")
    assert [analyse(RECORDED, "-o", tmp_path / name)[0] for name in targets] == [0, 0, 2, 2]
    assert (tmp_path / "notes.html").read_text() == "mine"


def test_the_command_needs_no_torch(tmp_path):
    (tmp_path / "s.pickle").write_bytes(pickle.dumps(RECORDED))
    code = "import sys; sys.modules['torch'] = None; from pytest_gpudebug import cli; sys.exit(cli.main())"
    command = [sys.executable, "-c", code, "memory", tmp_path / "s.pickle", "-o", tmp_path / "page.html"]
    assert subprocess.run(command, capture_output=True).returncode == 0


@quick
@given(st.data())
def test_a_change_to_any_part_is_analysed_or_refused(data):
    def change(part):
        key = data.draw(st.sampled_from(list(part) if isinstance(part, dict) else range(len(part))))
        if isinstance(part[key], (dict, list)) and part[key] and data.draw(st.integers(0, 5)):
            return change(part[key])
        part[key] = data.draw(st.sampled_from([None, -1, 2**70, 1.5, float("nan"), "x", [], [1], {}, b"x"]))
        return None

    try:
        state = memory.attribute(changed(change))
        html, text = page.render(state, "title"), str(state)
    except memory.SnapshotError as error:
        html = text = str(error)
    assert len(html) < 200_000
    assert text


@quick
@given(st.lists(st.tuples(st.integers(0, 7), st.integers(1, 99), st.integers(1, 12)), max_size=1500), st.data())
def test_the_timeline_agrees_with_a_plain_count_wherever_the_history_begins(moves, data):
    live, events, totals = {}, [], [0]
    for slot, size, line in moves:
        address = 512 * (slot + 1)
        if block := live.pop(address, None):
            events.append([{"action": a, "addr": address, "size": block.size} for a in snapshots.FREES[:2]])
        else:
            live[address] = snapshots.Block("cpu", address, size, [{"filename": "a.py", "line": line, "name": "f"}])
            events.append([{"action": "alloc", "addr": address, "size": size, "frames": live[address].frames}])
        totals.append(sum(each.size for each in live.values()))
    first = data.draw(st.integers(0, len(events)))
    kept = [event for pair in events[first:] for event in pair]
    for device in snapshots.devices({**snapshots.of_blocks(live.values()), "device_traces": [kept]}):
        line = timeline.of(device)
        assert line.peak == max(totals[first:]) == sum(count for _, count in line.at_peak)
        assert [sum(heights) for _, heights in line.columns] == [totals[first + step] for step, _ in line.columns]
        assert line.peak_step in dict(line.columns)
        assert min(min(heights) for _, heights in line.columns) >= 0


def test_sizes_are_read_as_people_type_them():
    typed = ["512MiB", " 512 mib ", "512M", "0.5 GiB", "536_870_912", 2**29, 2.0**29, "536870912 bytes"]
    assert set(map(declaration.size, typed)) == {2**29}
    assert [declaration.size(each) for each in ("1.5GB", "2kb", 1e9, "1e3", 0)] == [15 * 10**8, 2000, 10**9, 1000, 0]
    for wrong in ("", "-1", "MiB", "1,5GB", "5 apples", True, float("inf"), "512Mi B B"):
        with pytest.raises(ValueError, match="must be a size"):
            declaration.size(wrong)

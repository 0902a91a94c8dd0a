"""Evidence and reports keep their content when they cross a process boundary."""

from xml.etree import ElementTree

import pytest

from pytest_gpudebug.diagnosis.finding import Finding
from pytest_gpudebug.evidence import Gathered

MINIMAL_PLUGINS = ("--disable-plugin-autoload", "-pgpudebug", "-pxdist")
CONFTEST = """
    import pathlib, threading
    from pytest_gpudebug.diagnosis.finding import Finding
    class Unprintable:
        def __repr__(self): raise RuntimeError
    def pytest_gpudebug_failure(evidence):
        cycle = [1]
        cycle.append(cycle)
        evidence.facts["custom"] = {
            "keys": {(2, 3): "tuple", 1: "int", "1": "str", None: {b"a": "bytes"}},
            "values": [float("nan"), {4}, pathlib.Path("a/b"), Unprintable(), cycle, 2**20000 - 1],
            "lock": threading.Lock(),
        }
        evidence.note("a note")
        evidence.attach("attached.txt", "text")
        evidence.blame(Finding("custom", "a summary", facts={"more": {(): 1}}, files={"data.bin": b"\\xff\\x00"}))
"""
SUBTESTS = """
    import os, unittest
    def test_fixture(subtests):
        for value in range(3):
            with subtests.test(value=value): assert value == 1
    def test_fixture_passes(subtests):
        with subtests.test(): pass
    class Case(unittest.TestCase):
        def test_unittest(self):
            for value in range(2):
                with self.subTest(value=value): self.assertTrue(value)
    def test_last():
        if os.environ.get("CRASH"): os.abort()
        assert 0
"""


def test_the_files_of_a_finding_stay_bytes():
    finding = Finding("custom", "a summary", files={"data.bin": bytes(range(256))})
    assert Gathered.load(Gathered(finding=finding).dump()).finding == finding


def test_values_that_json_cannot_hold_cost_no_evidence(project, workers):
    project.write("conftest.py", CONFTEST)
    project.write("test_a.py", "def test_a(record_property):\n    record_property('shapes', {(1, 2): 3})\n    assert 0")
    run = project.run("--gpudebug=isolate", *MINIMAL_PLUGINS, *workers)
    entry = run["test_a"]
    facts = entry["facts"]["custom"]
    assert facts["keys"] == {"[2, 3]": "tuple", "1 (int)": "int", "1": "str", "null": {"b'a'": "bytes"}}
    unprintable, cycle = "<Unprintable: conversion raised RuntimeError>", [1, "<circular reference>"]
    assert facts["values"] == ["NaN", "{4}", "a/b", unprintable, cycle, "0x" + "f" * 5000]
    assert "lock object" in facts["lock"]
    assert (entry["cause"], entry["notes"], entry["facts"]["more"]) == ("custom", ["a note"], {"[]": 1})
    assert run.evidence("test_a", "attached.txt").read_text() == "text"
    assert run.evidence("test_a", "data.bin").read_bytes() == b"\xff\x00"


@pytest.mark.skipif(pytest.version_tuple < (9,), reason="pytest 9 added subtests")
def test_replayed_subtests_have_the_outcomes_of_a_plain_run(project, workers):
    def collect_outcomes(*args, **environ):
        run = project.run("--junitxml=out.xml", *MINIMAL_PLUGINS, *workers, *args, **environ)
        suite = ElementTree.parse(project.path / "out.xml").find("testsuite")
        counts = [suite.get(name) for name in ("tests", "failures", "errors", "skipped")]
        cases = [(case.get("name"), len(case.findall("failure"))) for case in suite.iter("testcase")]
        return run, (run.status, run.outcomes, counts, cases, run.output.count("contains 2 failed subtests"))

    project.write("test_a.py", SUBTESTS)
    _, expected = collect_outcomes()
    assert expected[-1] > 0
    for mode, crash in (("isolate", ""), ("auto", "1")):
        run, actual = collect_outcomes(f"--gpudebug={mode}", "--gpudebug-budget=0.001", CRASH=crash)
        assert actual == expected
        assert run.record["run"]["counts"] == {"failed": 3, "passed": 1}
        assert run.failed == {"test_fixture", "Case::test_unittest", "test_last"}

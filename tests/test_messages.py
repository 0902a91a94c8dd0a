"""Which error messages count as the same failure, in trials and in groups."""

import json
from pathlib import Path

import pytest

from pytest_gpudebug.failures import Failure
from pytest_gpudebug.report import groups

MINIMAL_PLUGINS = ("--disable-plugin-autoload", "-pgpudebug")
PREFIX = "the fused attention kernel cannot run with the arguments that were passed to it: "
SUITE = f"""
    import enum, pytest
    class Layout(enum.Enum): DENSE, SPARSE = "dense", "sparse"
    def look_up(key): return {{}}[key]
    def reject(reason): raise ValueError({PREFIX!r} + reason)
    @pytest.mark.parametrize("index", range(6))
    def test_key(index): look_up("bias" if index == 2 else "weight")
    @pytest.mark.parametrize("options", [{{"name": "mean"}}, {{"name": "sum"}}])
    def test_parameter_as_key(options): look_up(options["name"])
    @pytest.mark.parametrize("index", range(2))
    def test_reason(index): reject(["the mask is empty", "the query is not contiguous"][index])
    @pytest.mark.parametrize("layout", Layout)
    def test_parameter_in_reason(layout): reject(f"{{layout.value}} at {{id(layout):#x}} is unsupported")
"""


def compute_signature(message):
    return Failure.from_exception(ValueError(message), "call").signature


@pytest.mark.parametrize("prefix", [PREFIX, PREFIX * 5], ids=["after 60 characters", "after 300 characters"])
def test_messages_that_differ_late_have_different_signatures(prefix):
    assert compute_signature(f"{prefix}bad dtype") != compute_signature(f"{prefix}bad device")


@pytest.mark.parametrize(
    ("first", "second"),
    [
        ("size 8, " * 60, "size 1024, " * 60),
        ("size 8, " * 2000, "size 1024, " * 2000),
        ("/tmp/a/one.py at 0x7f00", "/var/b/c/two.py at 0xab"),
        ("tmpab_1cdef", "tmpzz9zzzzz"),
        ("1f0c9a7e-3b2d-4c5e-8f6a-0123456789ab", "deadbeef-aaaa-4bbb-8ccc-abcdefabcdef"),
        ("not in {'mean', 'sum'}", "not in {'sum', 'mean'}"),
        ("node add_3 is invalid", "node add is invalid"),
    ],
    ids=["long", "truncated", "paths", "temporary names", "UUIDs", "sets", "node names"],
)
def test_values_that_vary_between_runs_do_not_change_the_signature(first, second):
    assert compute_signature(PREFIX + first) == compute_signature(PREFIX + second)


def test_group_keys_of_short_messages_are_those_of_earlier_releases():
    entry = json.loads((Path(__file__).parent / "recorded/released-report/report.json").read_text())["tests"][0]
    culprit = {**entry["culprit"], "subsystem": None, "op": None}
    entry |= {"cause": "not_compiler", "culprit": culprit, "failure": "ValueError: bad mode 'sum' for 3 of /a/b.pt"}
    assert groups.key_of(entry) == "3b2330c74e31"


def test_groups_follow_the_whole_message_and_the_key_but_not_a_parameter(run_suite):
    _, run = run_suite(SUITE, "--gpudebug=auto", *MINIMAL_PLUGINS)
    members = [sorted(nodeid.partition("::test_")[2] for nodeid in group["nodeids"]) for group in run.record["groups"]]
    assert sorted(members) == [
        ["key[0]", "key[1]", "key[3]", "key[4]", "key[5]"],
        ["key[2]"],
        ["parameter_as_key[options0]", "parameter_as_key[options1]"],
        ["parameter_in_reason[Layout.DENSE]", "parameter_in_reason[Layout.SPARSE]"],
        ["reason[0]"],
        ["reason[1]"],
    ]


def test_the_stack_trace_in_a_cuda_graph_error_is_not_compared():
    # As torch 2.11 raised it on an H100, with the graph from the cache and with a new one.
    error = "Error: accessing tensor output of CUDAGraphs that has been overwritten by a subsequent run. Stack trace: "
    cached = f"{error}[Could not find stack trace]. To prevent overwriting, clone the tensor outside of torch.compile()"
    assert compute_signature(cached) == compute_signature(f'{error}File "/project/test_a.py", line 12, in inner')

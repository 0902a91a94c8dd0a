"""Real bugs of torch 2.13, as the benchmark has them."""

import json
import shutil
from pathlib import Path

import pytest
import torch

CASES = Path(__file__).parents[1] / "benchmarks" / "cases"
# Each stage, each innocent cause and both crashes. `benchmarks/run.py` checks them all, which takes twice as long.
CHOSEN = (
    "beat_accent channel_swap edge_messages fair_share feature_pyramid gated_residual grid_positions "
    "halo_exchange latent_sample mirror_state price_history vote_tally"
)


@pytest.mark.skipif(not torch.__version__.startswith("2.13"), reason="the cases were labelled on torch 2.13")
def test_every_cause_is_right_and_nine_in_ten_ops_and_lines(project):
    shutil.copytree(CASES, project.path, dirs_exist_ok=True)
    truth = {case["file"]: case for case in json.loads(project.read("truth.json"))}
    run = project.run(*(f"test_{name}.py" for name in CHOSEN.split()), "--gpudebug=auto", "--tb=no")
    # Some bugs need two threads or wide vector instructions.
    pairs = [(entry, truth[entry["nodeid"].partition("::")[0]]) for entry in run.record["tests"]]
    assert len(pairs) >= 10
    assert [entry["nodeid"] for entry, case in pairs if entry["cause"] not in case["cause"]] == []
    missed = [
        entry["nodeid"]
        for entry, case in pairs
        if entry["culprit"]["line"] != case["line"] or (case["ops"] and entry["culprit"]["op"] not in case["ops"])
    ]
    assert len(missed) <= len(pairs) // 10, missed

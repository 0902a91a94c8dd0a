"""Which of Inductor's options a diagnosis tries, against trial results given by a rule."""

import pytest
from test_reasoning import CASE, GRAPH, MISMATCH, Rule

from pytest_gpudebug.diagnosis import inductor, precision
from pytest_gpudebug.diagnosis.inquiry import AS_WRITTEN, Inquiry
from pytest_gpudebug.diagnosis.suspect import Suspect

ROUNDING = {"event": "values", "verdict": "rounding", "gap": 1e-7, "error": 1e-7, "eager_error": 1e-7, "share": 0}


def create_inquiry(fixing_option, inapplicable_options, *events):
    events = [{**GRAPH, "inapplicable_options": inapplicable_options}, *events]
    trials = Rule(lambda switches: None if fixing_option in switches.options else MISMATCH, lambda switches: events)
    return Inquiry(CASE, trials, "/", lambda: None)


def get_tried_options(inquiry):
    return {option for switches in inquiry.results for option in switches.options}


@pytest.mark.parametrize("is_applicable", [True, False])
@pytest.mark.parametrize("name", ["triton.nested_reduction", "triton.scalar_accumulators", "triton.enable_fp_fusion"])
def test_a_setting_is_tried_only_if_it_is_applicable(name, is_applicable):
    inquiry = create_inquiry((name, False), [] if is_applicable else [name])
    inductor.investigate(Suspect(inquiry, "inductor", "inductor", AS_WRITTEN, sharp=True))
    assert ((name, False) in get_tried_options(inquiry)) == is_applicable
    assert (name in str(inquiry.finding.workaround)) == is_applicable


@pytest.mark.parametrize("is_applicable", [True, False])
def test_strict_numerics_confirm_rounding_only_if_they_are_applicable(is_applicable):
    option, events = ("numerics", "strict"), ({**ROUNDING, "backward": False}, {"event": "checked"})
    inquiry = create_inquiry(option, [] if is_applicable else ["numerics"], *events)
    finding = precision.rounding(inquiry)
    assert (option in get_tried_options(inquiry)) == is_applicable
    expected = "torch.compile(..., options={'numerics': 'strict'})" if is_applicable else None
    assert (finding and finding.workaround) == expected

"""Takes the GPU core dump of a kernel's fault in a second run of the test.

With dumps enabled the driver may not report a fault, so they are never enabled in the run that decides the outcome.
"""

from __future__ import annotations

import contextlib
import re
import shutil

from ..stacks.cuda import cores, errors
from ..trials.bench import Bench
from ..trials.lab import Lab
from ..trials.spec import Switches
from .filing import Filed

# A child's error is quoted in the test's own, or is in the captured output.
_MESSAGE_START = re.compile(r"\n|(?<=Error): |what\(\): +")


def needs_core_dump(filed: Filed) -> bool:
    """Return True if the test asks for core dumps, and failed because a kernel of its own or of a child faulted."""
    case = filed.case
    if not case.max_core_count or filed.outcome or filed.is_remote or case.runs_once or case.fixture:
        return False
    output = "\n".join([filed.report.longreprtext, *(text for _, text in filed.report.sections)])
    return case.failure.may_be_late or any(map(errors.kills_context, _MESSAGE_START.split(output)))


def take_core_dump(filed: Filed, lab: Lab) -> None:
    """Run the test with core dumps enabled, and add a note with the command that opens each, or why there is none."""
    output_directory, commands = cores.private_folder(), []
    try:
        with contextlib.closing(
            Bench(lab, filed.case, cold=True, alone=True, output_directory=output_directory)
        ) as bench:
            result = bench.run(Switches(variables=tuple(cores.get_variables(output_directory).items())))
        commands = cores.list_debugger_commands(output_directory)
    finally:
        if not commands:
            shutil.rmtree(output_directory, ignore_errors=True)
    filed.gathered.notes += [f"GPU core dump: {command}" for command in commands]
    if not commands:
        outcome = result.reason or (f"the test failed with {result.failure}" if result.failure else "the test passed")
        advice = "--gpudebug=sanitize locates a bad access without one"
        filed.gathered.notes.append(f"no GPU core dump: in a run with dumps enabled, {outcome}; {advice}")

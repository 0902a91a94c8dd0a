"""Mode `nan`: the op and line behind a NaN or Inf that fails a test, or behind autograd's in-place error."""

from __future__ import annotations

import contextlib
import re
from collections.abc import Iterator
from typing import TYPE_CHECKING

from .declaration import Mode, Setting, flag

if TYPE_CHECKING:
    from ..evidence import Evidence

_SIGNS = re.compile(
    r"(?<![\w./\\])(?:nans?|infs?|infinity)(?![\w/\\]|\.\w)|\bis_?(?:nan|inf|finite)\b|\b(?:non-?|not )finite"
    r"|modified by an inplace operation|input should be between 0 and 1",
    re.IGNORECASE,
)
# Any difference from an expected 0 is infinite in relative terms.
_NO_SIGN = re.compile(r"relative difference[^:\n]*: inf", re.IGNORECASE)


def is_called_for(text: str) -> bool:
    """Whether a failure, by its full text, is worth a re-run in this mode."""
    # The source above the failing line may hold masks and checks that passed.
    marked = [line for line in text.splitlines() if re.match(r"[E>](?: |$)", line)]
    # `--tb=short` does not mark the failing line, but puts it under its place.
    shown = re.findall(r"^\S.*:\d+: in \S+\n(.*)", text, re.MULTILINE)
    return bool(_SIGNS.search(_NO_SIGN.sub("", "\n".join(marked + shown) if marked else text)))


@contextlib.contextmanager
def _aid(evidence: Evidence) -> Iterator[None]:
    from ..stacks.torch.nans import compiled
    from ..stacks.torch.nans.findings import Reporter
    from ..stacks.torch.nans.watch import Watch

    watch = Watch()
    reporter = Reporter(evidence, watch)
    evidence.on_failure(reporter.explain)
    evidence.on_pass(reporter.check)
    with compiled.watched(watch), watch.installed():
        yield
    reporter.finish()


MODE = Mode(
    "nan",
    "the op and line behind a NaN or Inf, forward or backward, or behind autograd's in-place error",
    _aid,
    {"fail_on_nan": Setting(flag, False, "fail a test that passes though an op made a NaN or Inf that survived")},
)

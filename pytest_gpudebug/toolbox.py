"""What the `gpudebug` fixture gives a test."""

from __future__ import annotations

import os
import pprint
import shutil
import sys
from pathlib import Path
from typing import TYPE_CHECKING, Any

from . import mismatches
from .diagnosis.finding import Finding
from .evidence import Evidence
from .report.folder import MOST_BYTES

if TYPE_CHECKING:
    from .memory import Analysis
    from .stacks.torch.checks import Compared


class Toolbox:
    def __init__(self, evidence: Evidence) -> None:
        self._evidence = evidence

    def attach(self, name: str, content: object) -> None:
        """Add text, bytes, a file (as a Path), or tensors (one, or lists and dicts of them) as they are now."""
        evidence = self._evidence

        def with_suffix(suffix: str) -> str:
            return name if Path(name).suffix == suffix or (Path(name).suffix and suffix != ".pt") else name + suffix

        if isinstance(content, (str, bytes)):
            evidence.attach(with_suffix(".txt" if isinstance(content, str) else ".bin"), content)
        elif isinstance(content, os.PathLike):
            if os.path.getsize(content) > MOST_BYTES:
                evidence.note(f"{name} was left out: it is larger than {MOST_BYTES // 2**20} MiB")
            else:
                shutil.copyfile(content, evidence.path(with_suffix(Path(content).suffix)))
        elif self._attach_tensors(with_suffix(".pt"), content):
            pass
        elif isinstance(content, (dict, list, tuple, int, float)):
            evidence.attach(with_suffix(".txt"), pprint.pformat(content))
        else:
            raise TypeError(f"attach takes text, bytes, a Path, tensors or plain data, not {type(content).__name__}")

    def keep(self) -> None:
        """Put this test's evidence into the report even if it passes."""
        self._evidence.keep()

    def snapshot(self, name: str = "snapshot") -> Analysis:
        """Keep what is in memory now, with its holders. The mode `memory` adds where each tensor was allocated."""
        from .memory import books

        return books.keep_snapshot(self._evidence, name)

    def compare(self, function: Any, /, *args: Any, **kwargs: Any) -> list[Compared]:
        """Fail unless `function`, compiled, is as close to float64 as eager is: outputs, gradients and writes."""
        __tracebackhide__ = True
        from .stacks.torch import checks

        results = []
        for compared, difference in checks.compare(function, args, kwargs):
            results.append(compared)
            if difference:
                mismatches.record(self._evidence, difference)
        rows = [f"{each.name}: compiled {each.compiled_error:.3g}, eager {each.eager_error:.3g}\n" for each in results]
        self._evidence.attach("compare.txt", "The largest differences from float64:\n" + "".join(rows))
        if not results:
            raise ValueError("compare needs a function that returns or changes a tensor")
        if problems := [f"{each.name}: {each.problem}" for each in results if each.problem]:
            raise AssertionError("\n".join(["compiled and eager results differ by more than rounding", *problems]))
        return results

    def gradcheck(
        self, function: Any, /, *args: Any, eps: float = 1e-6, atol: float = 1e-5, rtol: float = 1e-3
    ) -> None:
        """Fail unless autograd agrees with finite differences in float64, and name the input that is worst."""
        __tracebackhide__ = True
        from .stacks.torch import checks

        if worst := checks.gradcheck(function, args, eps, atol, rtol):
            self._evidence.facts["gradcheck"] = worst._asdict()
            summary = (
                f"the gradient of {worst.input} is wrong, worst at {list(worst.place)} for {worst.output}: "
                f"autograd gives {worst.analytical:.6g} and finite differences {worst.numerical:.6g}"
            )
            # The test may expect this error, and fail on another.
            finding = Finding("gradient", summary)
            self._evidence.on_failure(lambda error: self._evidence.blame(finding) if str(error) == summary else None)
            raise AssertionError(summary)

    def _attach_tensors(self, name: str, content: object) -> bool:
        if "torch" not in sys.modules:
            return False
        from .stacks.torch import saving

        if not saving.has_tensors(content):
            return False
        if saving.fits(content):
            saving.save(content, self._evidence.path(name))
        else:
            self._evidence.attach(f"{Path(name).stem}.txt", saving.describe(content))
            self._evidence.note(f"{name} is only described: the limit for tensors is {saving.LIMIT}")
        return True

"""compute-sanitizer: its command line, and its log as kernel, line and access."""

from __future__ import annotations

import os
import re
import shutil
from dataclasses import dataclass, field
from pathlib import Path

from ... import locations
from ...locations import Frame
from .. import cute

TOOLS = ("memcheck", "racecheck", "initcheck", "synccheck")

_PROGRAM = "compute-sanitizer"
_PREFIX = "========="
_SEVERITY = re.compile(r"(?:(error)|(warn(?:ing)?|info)): ", re.IGNORECASE)
_RACE = re.compile(r"(?:Race reported between|and) (\w+) access at (.*?)(?: \[\d+ hazards?\])?$")
_OFFSET = re.compile(r"\+0x[0-9a-f]+$|^0x[0-9a-f]+ in ")
_PLACE_LAST = re.compile(r"(?P<kernel>.*) in (?P<file>.+):(?P<line>\d+)$")
_PLACE_FIRST = re.compile(r"(?P<file>[^:]+):(?P<line>\d+):(?P<kernel>.*)$")
_PYTHON_FRAME = re.compile(r"Host Frame: ?\S+ in (.+\.py):(\d+)$")
_TROUBLE = re.compile(
    r"Internal Sanitizer Error|not supported(?!.*clearing it)|Unable to find injection|No attachable|Failed to init|"
    r"[Ss]anitizer (will be disabled|failed to)|unsupported driver|failure to track"
)
_HOST_API_ERRORS = ("Host API memory access error", "Host API uninitialized memory access")
_NO_CUDA_CALL = "terminated before first instrumented API call"
_LAUNCH_ERROR = re.compile(rf"^{_PREFIX} (Error\b.*|Target application .*)", re.MULTILINE)
_COUNTED = re.compile(r"ERROR SUMMARY: [1-9].*")


@dataclass
class Report:
    """One fault, however many threads made it."""

    access: str
    is_error: bool = True
    kernel: str | None = None
    place: Frame | None = None
    """In the kernel's source. Only a kernel built with line information has one."""
    details: list[str] = field(default_factory=list)
    host: list[Frame] = field(default_factory=list)
    """The Python frames of the launch, the outermost first."""
    count: int = 1


def variables(with_cute: bool = True) -> dict[str, str]:
    """For the program to check."""
    lines = {name: os.environ.get(name, value) for name, value in cute.variables("LINEINFO", "1").items() if with_cute}
    # A block from torch's cache lies inside a larger allocation, where an overrun goes unseen.
    return {"PYTORCH_NO_CUDA_MEMORY_CACHING": "1", **lines}


def find() -> str | None:
    homes = [os.environ.get(name) for name in ("CUDA_HOME", "CUDA_PATH")]
    folders = [os.path.join(home, "bin") for home in (*homes, "/usr/local/cuda") if home]
    return shutil.which(_PROGRAM) or shutil.which(_PROGRAM, path=os.pathsep.join(folders))


def command(tool: str, log: Path) -> list[str]:
    """What stands before the program to check."""
    options = {
        "tool": tool,
        "log-file": str(log).replace("%", "%%"),
        # torch and Triton probe the driver with calls that are meant to fail.
        "report-api-errors": "no",
        "strip-paths": "no",
        "target-processes": "all",
        # Loading torch can take longer than the tool waits for the first CUDA call.
        "launch-timeout": "0",
    }
    # Without a gap, an overrun into the next allocation counts as valid.
    options |= {"padding": "32"} if tool == "memcheck" else {}
    return [find() or _PROGRAM, *(word for name, value in options.items() for word in (f"--{name}", value))]


def trouble(log: str) -> str | None:
    """Why the tool could not do its work, if it says so."""
    said = next((line.removeprefix(_PREFIX).strip() for line in log.splitlines() if _TROUBLE.search(line)), None)
    counted = _COUNTED.search(log)
    return said or (
        f"its log has an error of an unknown kind ({counted[0].strip()})" if counted and not parse(log) else None
    )


def find_launch_error(log: str) -> str | None:
    """Return the tool's first message about its target process. A test that crashes also causes one."""
    return match[1].strip() if (match := _LAUNCH_ERROR.search(log)) else None


def saw_cuda_call(log: str) -> bool:
    return _NO_CUDA_CALL not in log


def parse(log: str) -> list[Report]:
    """Errors first, each in the order seen."""
    reports: dict[object, Report] = {}
    for headline, *body in _blocks(log):
        if report := _report(headline, body):
            key = report.access, report.kernel, report.place
            reports.setdefault(key, report).count += reports[key] is not report
    return sorted(reports.values(), key=lambda report: not report.is_error)


def _blocks(log: str) -> list[list[str]]:
    blocks: list[list[str]] = []
    for line in (line.removeprefix(_PREFIX) for line in log.splitlines() if line.startswith(_PREFIX)):
        if line.startswith("  ") and blocks:
            blocks[-1].append(line.strip())
        elif line.strip():
            blocks.append([line.strip()])
    return blocks


def _report(headline: str, body: list[str]) -> Report | None:
    severity = _SEVERITY.match(headline)
    report = Report(headline[severity.end() if severity else 0 :].rstrip("."), not (severity and severity[2]))
    frames = [line.removeprefix("Device Frame:").strip() for line in body if line.startswith("Device Frame:")]
    if race := _RACE.match(report.access):
        others = [found for line in body if (found := _RACE.match(line))]
        report.access = f"Race on shared memory between a {race[1].lower()} and a {(others or [race])[0][1].lower()}"
        report.details = [
            f"the other access is at {place[0]}:{place[1]}" for each in others[:1] if (place := _site(each[2])[1])
        ]
        sites = [race[2]]
    else:
        sites = [line[3:] for line in body if line.startswith("at ")] + frames
        report.details = [
            line for line in body if re.match(r"by thread|Access|Address|and is|Uninitialized|Barrier", line)
        ]
        if not sites and not report.access.startswith(_HOST_API_ERRORS):
            return None
        report.access = re.sub(r" at host access to 0x\w+", "", report.access)
    if sites:
        # The fault is often in a header's helper that the kernel calls.
        places = [place for site in sites if (place := _site(site)[1])]
        own = [place for place in places if not _is_header(place[0])]
        report.kernel, report.place = _site(sites[-1])[0], next(iter(own or places), None)
    report.host = [(found[1], int(found[2])) for line in body[::-1] if (found := _PYTHON_FRAME.match(line))]
    return report


def _site(text: str) -> tuple[str, Frame | None]:
    text = re.sub(r"^0x[0-9a-f]+ in ", "", text)
    found = _PLACE_LAST.match(text) or _PLACE_FIRST.match(text)
    kernel = _OFFSET.sub("", found["kernel"] if found else text)
    return locations.plain_function(kernel), (found["file"], int(found["line"])) if found else None


def _is_header(file: str) -> bool:
    return locations.is_installed(file) or bool(re.search(r"/cuda[^/]*/(targets|include)/|sm_\d+_\w+\.h", file))

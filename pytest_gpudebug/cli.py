"""The `gpudebug` command."""

from __future__ import annotations

import argparse
import io
import json
import os
import sys
from collections.abc import Sequence
from pathlib import Path

from . import redaction
from .defaults import DEFAULT_DIRECTORY
from .paths import ExpansionError, expand_path
from .quantities import plural
from .report import bisecting, comparison, folder, github, markdown, renderings, summary, text

_BAD_INPUT = 2
# `git bisect run` stops at this status. It would take 2 for a bad commit.
_ABORT = 128


def main(argv: Sequence[str] | None = None) -> int:
    redaction.get_redactor().add_secrets(redaction.extract_from_variables(os.environ))
    args = argparse.Namespace()
    try:
        _parser().parse_args(argv, args)
    except ExpansionError as error:
        return _refuse(str(error), _get_error_status(args))
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")
    if args.command == "doctor":
        from .doctor import examine

        print(examine())
        return 0
    if args.command == "memory":
        return _memory(args.snapshot, args.json, args.html)
    try:
        return {"show": _show, "diff": _diff, "merge": _merge, "recheck": _recheck}[args.command](args)
    except BrokenPipeError:
        # The reader has had enough, as `head` does. Python would flush again at exit.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 128 + 13
    except (folder.FolderError, OSError) as error:
        return _refuse(str(error), _get_error_status(args))
    except (MemoryError, RecursionError) as error:
        reason = "too large for the available memory" if isinstance(error, MemoryError) else "nested too deeply"
    # Outside the handler, whose traceback keeps the records in memory.
    return _refuse(f"the report is {reason}", _get_error_status(args))


def _get_error_status(args: argparse.Namespace) -> int:
    return _ABORT if args.command == "recheck" else _BAD_INPUT


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(prog="gpudebug", description="The command of pytest-gpudebug.")
    commands = parser.add_subparsers(dest="command", required=True)
    show = commands.add_parser("show", help="print the verdicts of a report folder")
    show.add_argument("folder", nargs="?", type=_folder, default=Path(DEFAULT_DIRECTORY), metavar="DIR")
    show.add_argument("--markdown", action="store_true", help="print Markdown, as for a step's summary")
    show.add_argument("--rebuild", action="store_true", help="also write the folder's page and summary anew")
    diff = commands.add_parser("diff", help="compare two report folders; exit with 1 on a regression")
    diff.add_argument("old", type=_folder, metavar="OLD")
    diff.add_argument("new", type=_folder, metavar="NEW")
    form = diff.add_mutually_exclusive_group()
    form.add_argument("--markdown", action="store_true", help="print NEW and the comparison as Markdown")
    form.add_argument("--json", action="store_true", help="print JSON in place of text")
    merge = commands.add_parser("merge", help="join the report folders of shards, and regroup their failures")
    merge.add_argument("folders", nargs="+", type=_folder, metavar="DIR")
    merge.add_argument(
        "-o", "--output", type=_parse_output_path, required=True, metavar="OUT", help="the folder to write"
    )
    words = "for git bisect run: exit with 0 if a test passes, 1 if it fails as in the report, else 125"
    recheck = commands.add_parser("recheck", help=words)
    recheck.add_argument("folder", type=_folder, metavar="DIR")
    recheck.add_argument("nodeid", metavar="NODEID")
    recheck.add_argument("--shard", metavar="NAME", help="whose failure, in a merged report (default: the first)")
    commands.add_parser("doctor", help="print versions, devices, tools, usable modes and variables set in vain")
    memory = commands.add_parser("memory", help="analyse a snapshot of torch's allocator")
    memory.add_argument(
        "snapshot", type=_parse_input_path, metavar="SNAPSHOT", help="a pickle, as from _dump_snapshot()"
    )
    memory.add_argument(
        "-o", "--html", type=_parse_output_path, metavar="PAGE", help="also write a timeline and a map of segments"
    )
    memory.add_argument("--json", action="store_true", help="print JSON in place of text")
    return parser


def _folder(given: str) -> Path:
    return folder.named(_parse_input_path(given))


def _parse_input_path(argument: str) -> Path:
    # A shell may have produced the name of an existing file that contains a `$`.
    return Path(argument if os.path.exists(argument) else expand_path(argument))


def _parse_output_path(argument: str) -> Path:
    return Path(expand_path(argument))


def _memory(path: Path, as_json: bool, html: Path | None) -> int:
    from .memory import SnapshotError, command

    try:
        output = command.examine(path, as_json, html)
        redactor = redaction.get_redactor()
        if html:
            html.write_bytes(redactor.redact_file(html.name, html.read_bytes()))
        print(json.dumps(redactor.redact_json(json.loads(output)), indent=1) if as_json else text.printable(output))
    except SnapshotError as error:
        return _refuse(f"cannot analyse {path}: {error}")
    except OSError as error:
        return _refuse(f"{error.filename or path}: {error.strerror}")
    return 0


def _refuse(reason: str, status: int = _BAD_INPUT) -> int:
    print(github.inert(f"gpudebug: {text.printable(reason)}"), file=sys.stderr)
    return status


def _show(args: argparse.Namespace) -> int:
    record = folder.read_redacted(args.folder)
    with folder.checked(args.folder):
        print(_markdown(record, args.folder) if args.markdown else summary.whole(record, str(args.folder)))
        for name in renderings.write(record, args.folder) if args.rebuild else ():
            print(text.printable(f"wrote {args.folder / name}"), file=sys.stderr)
    return 0


def _diff(args: argparse.Namespace) -> int:
    old, new = folder.read_redacted(args.old), folder.read_redacted(args.new)
    with folder.checked(args.old, args.new):
        found = new["baseline"] = comparison.of(old, new)
        # What NEW was compared with when it ran is of no concern here.
        new.get("run", {}).pop("baseline", None)
        if found["new"]:
            bisecting.add_commands(new, args.new, bisecting.top_of(Path.cwd()), old.get("run", {}).get("commit"))
        if args.json:
            print(json.dumps(found, indent=1))
        else:
            print(_markdown(new, args.new) if args.markdown else summary.joined(summary.of_baseline(new, True), new))
    return int(found["is_regression"])


def _merge(args: argparse.Namespace) -> int:
    from .report.merging import merge

    record, path = merge(args.folders, args.output)
    closing = f"merged {plural(len(record['shards']), 'shard')}: {path / folder.REPORT}"
    told = [*summary.lines(record, str(path), False), *summary.of_baseline(record), (text.printable(closing), True)]
    print(summary.joined(told, record))
    return 0


def _recheck(args: argparse.Namespace) -> int:
    from .run.recheck import recheck

    status, why = recheck(args.folder, args.nodeid, args.shard)
    print(github.inert(text.printable(f"gpudebug: {why}")))
    return status


def _markdown(record: folder.Record, path: Path) -> str:
    # Room for what `inert` and `print` add.
    return github.inert(markdown.render(record, str(path), markdown.MOST_BYTES * 3 // 4))

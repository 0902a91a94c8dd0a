"""Watches each compile of CuTe DSL: its kernels, diagnostics and files."""

from __future__ import annotations

import contextlib
import ctypes
import importlib
import inspect
import os
import re
import shutil
import sys
from collections.abc import Callable, Collection, Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

from ... import imports
from ...locations import Frame
from .. import hooks, names
from . import DSL, FOLDER, is_loaded, messages, settings
from .messages import Build, Diagnostic, Kernel

_DIAGNOSTICS = "cutlass.base_dsl.diagnostics"
_NO_SASS = "no SASS, as nvdisasm is missing or too old: pip install 'nvidia-cutlass-dsl-libs-base[sass]'"


class CuteDebug:
    """What CuTe DSL has compiled so far. Its files are in `folder`, in a folder for each build.

    `work` must outlive the test, as do the files of a device function and the test's child processes. `log` has
    the level, and whether to print it too.
    """

    def __init__(
        self,
        folder: Path,
        work: Path,
        variables: Mapping[str, str],
        keep: Collection[str],
        needed: str = "",
        on_build: Callable[[Build], None] = lambda build: None,
        log: tuple[int, bool] | None = None,
    ) -> None:
        self._log = log
        self.folder = folder / FOLDER
        self.builds: list[Build] = []
        self.notes: list[str] = []
        # The DSL would refuse to start without nvdisasm, and fail a compile if that did.
        tokens = {"cubin" if each == "sass" else each for each in keep}
        self._settings = settings.Settings({**variables, "KEEP": ",".join(sorted(tokens))}, needed, work)
        self._keep, self._on_build = keep, on_build
        self._build: Build | None = None
        self._files: dict[str, tuple[Path, int | None]] = {}
        self._cubins: list[Path] = []
        self._asked: dict[str, bool] = {}
        self._lines: dict[Frame, set[str]] = {}
        self._named: dict[tuple[str, str], str] = {}

    @property
    def kernels(self) -> list[Kernel]:
        return [kernel for build in self.builds for kernel in build.kernels]

    @property
    def diagnostics(self) -> list[Diagnostic]:
        return [each for build in self.builds for each in build.diagnostics]

    @property
    def overruled(self) -> list[str]:
        """The variables, without their prefix, that the user has set to something else."""
        return self._settings.overruled

    @contextlib.contextmanager
    def open(self) -> Iterator[CuteDebug]:
        """This does not import the DSL, which would then miss the variables that a later test sets before it does."""

        def load(execute: Callable[[Any], None], module: Any) -> None:
            with self._settings.withheld():
                execute(module)
                importlib.import_module("cutlass.cute")
            self._attach(stack)

        with contextlib.ExitStack() as stack:
            stack.enter_context(self._settings.exported())
            if is_loaded():
                self._attach(stack)
            else:
                stack.callback(imports.around("cutlass", load))
            yield self
            self._take_childrens()
            self._disassemble()

    def _attach(self, stack: contextlib.ExitStack) -> None:
        wrappers: dict[str, Callable[..., Any]] = {
            f"{DSL}:BaseDSL._prepare_compilation": self._begin,
            f"{DSL}:BaseDSL._customize_generated_name": self._name,
            f"{DSL}:BaseDSL.post_compilation_cleanup": self._end,
            "cutlass._mlir_helpers.op:_get_location_from_frame_info": self._locate,
            "cutlass.base_dsl.compile_backend:CompilerBackend.compile": self._compile,
            f"{_DIAGNOSTICS}:_normalize_ptxas_diagnostics": self._read_ptxas,
            f"{_DIAGNOSTICS}:CompilerDiagnosticSession._collected_diagnostics": self._read_diagnostics,
        }
        stack.enter_context(self._settings.applied())
        for path, wrapper in wrappers.items():
            stack.callback(hooks.around(path, wrapper))
        if self._log:
            stack.enter_context(settings.logged(self.folder / "log.txt", *self._log))

    def _begin(self, original: Callable[..., Any], dsl: Any, function: Any, /, *args: Any, **kwargs: Any) -> Any:
        self._build = None
        self._settings.update(dsl)
        given, self._lines, self._named = dsl.compile_options, {}, {}
        wants = {"ptx": given.dump_ptx_path, "cubin": given.dump_cubin_path, "sass": given.dump_sass_path}
        self._asked = {f"kernels.{kind}": path is not None for kind, path in wants.items()}
        self._asked["kernels.cubin"] |= self._asked["kernels.sass"]
        uncached = kwargs.get("no_cache") or kwargs.get("compile_only") or dsl.envar.no_cache
        # The DSL warns and turns its cache off to keep PTX. One build is enough for all calls in a test.
        setup = original(dsl, function, *args, **{**kwargs, "no_cache": True})
        setup.no_cache = bool(uncached)
        settings.point_at_users_lines()
        options, stem = dsl.compile_options, Path(dsl.envar.dump_dir, f"{dsl.name.lower()}_{setup.function_name}")
        paths = {
            "raw.mlir": dsl.envar.keep_ir and f"{stem}.mlir",
            "clean.mlir": dsl.envar.keep_ir_clean and f"{stem}_clean.mlir",
            "kernels.ptx": options.full_ptx_path,
            "kernels.cubin": options.full_cubin_path,
            "kernels.sass": options.dump_sass_path,
        }
        self._files = {name: (Path(path), _changed(Path(path))) for name, path in paths.items() if path}
        self._build = Build(_described(function)[0], setup.function_name, options.gpu_arch or dsl.envar.arch)
        self._is_new, self._is_device = setup.no_cache, sys._getframe(2).f_code.co_name == "_device_func_impl"
        return setup

    def _name(self, original: Callable[..., str], dsl: Any, *args: Any, **kwargs: Any) -> str:
        symbol = original(dsl, *args, **kwargs)
        if self._build and "unique_suffix" in kwargs:
            name, file, line = _described(dsl.funcBody)
            self._build.kernels.append(Kernel(name, symbol, file, line))
        return symbol

    def _locate(self, original: Callable[..., Any], frame: Any) -> Any:
        """A diagnostic has only the innermost line, which may lie in a function that several kernels share."""
        if self._build and self._build.kernels:
            self._lines.setdefault((frame.filename, frame.lineno), set()).add(self._build.kernels[-1].function)
        return original(frame)

    def _compile(self, original: Callable[..., Any], *args: Any) -> Any:
        self._is_new = True
        # The compiler may crash or hang.
        self._take_files()
        return original(*args)

    def _read_ptxas(self, original: Callable[..., Any], found: Any) -> Any:
        for each in found:
            if self._build and each.name == "RemarkPTXAS":
                self._build.read_usage(each.message)
            # The DSL is about to replace the words that name the kernel.
            for kernel in self._build.kernels if self._build else ():
                if f"`{kernel.symbol}`" in each.reason:
                    self._named.setdefault((each.name, each.location), kernel.function)
        return original(found)

    def _read_diagnostics(self, original: Callable[..., Any], session: Any) -> Any:
        found = original(session)
        for each in found:
            if self._build:
                self._build.add(each, self._named.get((each.name, each.location)), self._lines)
        return found

    def _end(self, original: Callable[..., None], dsl: Any) -> None:
        original(dsl)
        if (build := self._build) is None:
            return
        # This runs in a `finally`. An error that the test itself is handling has come through other frames.
        error = sys.exc_info()[1]
        if error and error.__traceback__ and error.__traceback__.tb_frame is sys._getframe(2):
            build.failed = True
            setattr(error, messages.BUILD_OF_ERROR, build)
        if self._is_new or build.failed:
            self._take_files()
            self.builds.append(build)
            self._on_build(build)
        self._tidy(dsl)
        self._build = None

    def _tidy(self, dsl: Any) -> None:
        """Leave the files that the call's own options ask for where they would have been, and no others of ours."""
        for name, (path, changed) in self._files.items() if not self._is_device else ():
            is_asked, is_ours = self._asked.get(name, False), path.parent == self._settings.own_dumps
            if is_asked and is_ours and changed:
                with contextlib.suppress(OSError):
                    shutil.copyfile(path, self._settings.usual_dumps(dsl) / path.name)
            is_extra = not is_asked and self._settings.is_ours("KEEP") and self._settings.is_ours("DUMP_DIR")
            if is_ours or (is_extra and changed and self._build and self._build.folder):
                path.unlink(missing_ok=True)

    def _take_files(self) -> None:
        """The DSL names them after the function and its arguments, so a later build may overwrite them."""
        if (build := self._build) is None:
            return
        for name, (path, before) in self._files.items():
            if (now := _changed(path)) in (None, before):
                continue
            self._files[name] = path, now
            readable = re.sub(r"[^\w.]", "_", build.function, flags=re.ASCII)[-60:]
            build.folder = f"{FOLDER}/{len(self.builds) + 1}-{readable}"
            try:
                (folder := self.folder.parent / build.folder).mkdir(parents=True, exist_ok=True)
                shutil.copyfile(path, folder / name)
            except OSError as error:
                self.notes.append(f"CuTe's files are incomplete: {error.strerror}")
            else:
                self._cubins += [folder / name] * (name.endswith(".cubin") and "kernels.sass" not in self._files)

    def _take_childrens(self) -> None:
        for path in self._settings.childrens_dumps.iterdir():
            if path.is_file():
                (folder := self.folder / "child-processes").mkdir(parents=True, exist_ok=True)
                shutil.move(path, folder / path.name)
                self._cubins += [folder / path.name] * (path.suffix == ".cubin")

    def _disassemble(self) -> None:
        """All at once, since nvdisasm takes longer than a small compile does."""
        if not (self._cubins and "sass" in self._keep and self._settings.is_ours("KEEP")):
            return
        if not is_loaded():
            self.notes.append("no SASS, as only child processes have loaded the DSL")
            return
        dump = hooks.find("cutlass.base_dsl.env_manager:dump_sass")
        flags = hooks.find("cutlass.base_dsl.compiler:NvdisasmOptions")._default

        def disassemble(cubin: Path) -> None:
            sass = cubin.with_suffix(".sass")
            try:
                dump(str(cubin), str(sass), flags)
            except Exception:
                sass.unlink(missing_ok=True)
                self.notes.append(_NO_SASS)
            if "cubin" not in self._keep:
                cubin.unlink()

        with ThreadPoolExecutor(min(8, os.cpu_count() or 1)) as pool:
            list(pool.map(disassemble, self._cubins))


def flush_printf() -> None:
    """`cute.printf` writes through C's buffer, and from a kernel only once the host has waited for it."""
    from ..torch import state

    state.context_error()
    if os.name == "posix":
        ctypes.CDLL(None).fflush(None)


def _described(function: Any) -> tuple[str, str, int]:
    function = inspect.unwrap(function)
    code = getattr(function, "_original_code", function.__code__)
    return function.__qualname__.replace(".<locals>", ""), code.co_filename, names.line_of_def(code)


def _changed(path: Path) -> int | None:
    try:
        return path.stat().st_mtime_ns
    except OSError:
        return None

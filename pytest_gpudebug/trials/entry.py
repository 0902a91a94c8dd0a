"""Where a new interpreter starts: it becomes a template or takes its one job, and then runs that job's session."""

from __future__ import annotations

import gc
import importlib
import os
import socket
import sys
import warnings
from pathlib import Path
from typing import NoReturn

from ..execution.sandboxes import confinement
from ..faults import startup
from . import fork_safety, processes, server

_SKIP_WARM_UP_VARIABLE = "PYTEST_GPUDEBUG_SKIP_WARM_UP"


def main(source: str, preload: str) -> NoReturn:
    """`source` is the descriptor of the channel, or the folder of the only job."""
    startup.disconnect_remote_caches()
    if not source.isdigit():
        processes.die_with_parent()
        job = server.Job(Path(source))
        confinement.restrict_interpreter(job.folder)
    else:
        if preload:
            # Nothing reads the channel while torch loads, so its closing would go unseen.
            with processes.die_when_closed(int(source)):
                _preload(preload)
        job = server.serve(socket.socket(fileno=int(source)))
    from . import real, session, trial

    (real.RealSession if session.order_of(job)["is_real"] else trial.TrialSession)(job).main()


def _preload(level: str) -> None:
    """torch; with it the compiler's `modules`; or the `compiler`, warmed up and on the trials' own cache."""
    skips_warm_up = os.environ.pop(_SKIP_WARM_UP_VARIABLE, None)
    start_environ = dict(os.environ)
    gc.disable()
    # `-W error` applies to the test, under pytest's filters, and not to these imports.
    with warnings.catch_warnings(action="ignore"):
        importlib.import_module("torch")
        for module in ("real", "trial"):
            importlib.import_module(f"{__package__}.{module}")
        if level == "modules":
            importlib.import_module("torch._inductor.compile_fx")
        elif level == "compiler":
            from ..stacks.torch import warmup

            warmup.import_compiler()
            if not skips_warm_up and not fork_safety.find_template_obstacle():
                with fork_safety.suppress_progress_bar_state():
                    warmup.warm_up_compiler()
                if fork_safety.find_template_obstacle():
                    # A template without the warm-up is still much faster than importing torch in each trial.
                    os.execve(
                        sys.executable,
                        [sys.executable, *sys.orig_argv[1:]],
                        {**start_environ, _SKIP_WARM_UP_VARIABLE: "1"},
                    )
    gc.enable()

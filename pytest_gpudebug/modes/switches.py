"""Mode `switches`: torch's remaining aids, each switched on by a setting."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator
from typing import TYPE_CHECKING

from .declaration import Mode, Read, Setting, Variable, choice, flag, table

if TYPE_CHECKING:
    from ..evidence import Evidence


@contextlib.contextmanager
def _aid(evidence: Evidence) -> Iterator[None]:
    settings = evidence.settings
    if all(settings[name] == each.default for name, each in MODE.settings.items() if name != "env"):
        yield
        return
    from ..stacks.torch import configs

    with (
        configs.patched(dynamo=settings["dynamo"], inductor=settings["inductor"]),
        configs.warn_always(settings["warn_always"]),
        configs.autograd_fallback(settings["autograd_fallback"]),
    ):
        yield


def _environment(value: object) -> dict[str, str]:
    found = {name.strip(): str(int(each) if isinstance(each, bool) else each) for name, each in table(value).items()}
    if any(not name or "=" in name or "\0" in name + text for name, text in found.items()):
        raise ValueError("must hold names and values that an environment can")
    from ..stacks.torch.variables import idle

    for name, problem in idle(found).items():
        raise ValueError(f"sets {name}, which {problem}")
    return found


MODE = Mode(
    "switches",
    "any other variable or config of torch's, given as settings",
    _aid,
    {
        "env": Setting(_environment, {}, "variables that the test's process starts with"),
        "dynamo": Setting(table, {}, "values for torch._dynamo.config"),
        "inductor": Setting(table, {}, "values for torch._inductor.config"),
        "warn_always": Setting(flag, None, "repeat the warnings that torch gives once"),
        "autograd_fallback": Setting(choice("nothing", "warn"), None, "what an op with no autograd kernel does"),
    },
    lambda settings: [Variable(name, value, Read.IMPORT) for name, value in settings["env"].items()],
    alters=True,
)

"""Keeps a sandboxed trial from waiting for the Hugging Face Hub.

Without a network, huggingface_hub retries each file of a cached model for about 23 s before it uses the cache.
"""

from __future__ import annotations

import re
from collections.abc import Iterable, Mapping
from typing import Any

ADDRESS = "huggingface.co:443"
_OFFLINE_VARIABLE = "HF_HUB_OFFLINE"
_OFFLINE_ERROR = re.compile(r"^E? *[\w.]*(OfflineModeIsEnabled|LocalEntryNotFoundError)\b", re.MULTILINE)


def get_offline_variables(environ: Mapping[str, str]) -> dict[str, str]:
    """Return none if the endpoint is local, since the test may start that server itself."""
    is_local = re.search(r"//(localhost|127\.|\[::1])", environ.get("HF_ENDPOINT", ""))
    return {} if is_local else {_OFFLINE_VARIABLE: "1"}


def is_offline_error(phases: Iterable[Mapping[str, Any]]) -> bool:
    return any(_OFFLINE_ERROR.search(phase.get("text", "")) for phase in phases)

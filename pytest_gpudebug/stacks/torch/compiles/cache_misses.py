"""Makes the compiler do the work that its graph caches would spare it, and leaves those caches as they are."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterator
from typing import Any

from ... import hooks

_CACHES = (
    "torch._inductor.codecache:FxGraphCache",
    "torch._functorch._aot_autograd.autograd_cache:AOTAutogradCache",
)


@contextlib.contextmanager
def once_each() -> Iterator[None]:
    """An entry from before misses once. The caches stay on, since a test may count on hitting what it has compiled."""
    with contextlib.ExitStack() as stack:
        for path in _CACHES:
            cache = _Cache()
            stack.callback(hooks.around(f"{path}.find_guarded_entry", cache.find))
            stack.callback(hooks.around(f"{path}._write_to_local_cache", cache.write))
        yield


class _Cache:
    def __init__(self) -> None:
        self._seen: set[int] = set()
        self._hidden: set[str] = set()

    def find(self, original: Callable[..., Any], key: str, *args: Any, **kwargs: Any) -> Any:
        entry, content, details = original(key, *args, **kwargs)
        if entry is None or hash(content) in self._seen:
            return entry, content, details
        self._seen.add(hash(content))
        self._hidden.add(key)
        return None, None, {"cache_status_detailed": "full_miss"}

    def write(self, original: Callable[..., None], key: str, content: bytes) -> None:
        if key in self._hidden:
            # The cache has this graph, and would grow by a copy in each run.
            self._hidden.remove(key)
        else:
            self._seen.add(hash(content))
            original(key, content)

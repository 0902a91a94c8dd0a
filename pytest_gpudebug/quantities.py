"""Sizes and counts, as people read them."""

from __future__ import annotations


def size(count: float) -> str:
    for unit in ("B", "KiB", "MiB", "GiB", "TiB"):
        if abs(count) < 1023.95:
            return f"{count:.1f}".removesuffix(".0") + f" {unit}"
        count /= 1024
    return f"{count:.1f} PiB"


def over(count: int, limit: int, between: str) -> str:
    """Two sizes, in bytes if they would look the same."""
    shown = (size(count), size(limit)) if size(count) != size(limit) else (f"{count:,} B", f"{limit:,} B")
    return f"{shown[0]} {between}{shown[1]}"


def plural(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'s' * (count != 1)}"

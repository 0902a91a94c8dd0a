"""Draws where two tensors differ. A cell is 0 if it agrees, up to 1 as it differs more, and infinite for a NaN."""

from __future__ import annotations

import math
import struct
import zlib
from collections.abc import Sequence

Cells = Sequence[Sequence[float]]

_SIDE = 512
_TEXT_COLUMNS, _TEXT_ROWS = 96, 48
# Grey where they agree, magenta for NaN and Inf, and between those from yellow to dark red.
_PALETTE = bytes(
    [238, 238, 238, 200, 0, 200, *(c for n in range(254) for c in (255 - n * 110 // 253, 210 - n * 210 // 253, 40))]
)


def png(cells: Cells) -> bytes:
    def chunk(kind: bytes, data: bytes) -> bytes:
        return struct.pack(">I", len(data)) + kind + data + struct.pack(">I", zlib.crc32(kind + data))

    wide, high = max(1, min(32, _SIDE // len(cells[0]))), max(1, min(32, _SIDE // len(cells)))
    rows = (b"\0" + b"".join(bytes([_colour(cell)]) * wide for cell in row) for row in cells)
    header = struct.pack(">IIBBBBB", wide * len(cells[0]), high * len(cells), 8, 3, 0, 0, 0)
    chunks = {
        b"IHDR": header,
        b"PLTE": _PALETTE,
        b"IDAT": zlib.compress(b"".join(r * high for r in rows)),
        b"IEND": b"",
    }
    return b"\x89PNG\r\n\x1a\n" + b"".join(chunk(*each) for each in chunks.items())


def text(cells: Cells) -> str:
    down, across = math.ceil(len(cells) / _TEXT_ROWS), math.ceil(len(cells[0]) / _TEXT_COLUMNS)
    lines = ["(. agrees, x differs, X differs most, ! NaN or Inf on one side)"]
    for top in range(0, len(cells), down):
        row = [max(column) for column in zip(*cells[top : top + down], strict=True)]
        worst = (max(row[left : left + across]) for left in range(0, len(row), across))
        lines.append("".join("!" if cell == math.inf else ".xX"[math.ceil(2 * cell)] for cell in worst))
    return "\n".join(lines)


def _colour(cell: float) -> int:
    return 1 if cell == math.inf else 2 + int(253 * cell) if cell else 0

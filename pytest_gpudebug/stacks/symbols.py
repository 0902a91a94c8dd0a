"""Redirects the calls that a loaded ELF library makes to a function in another library."""

from __future__ import annotations

import ctypes
import mmap
import os
import struct
import sys
from collections.abc import Iterator

_RTLD_DI_LINKMAP = 2
_DT_PLTRELSZ, _DT_STRTAB, _DT_SYMTAB, _DT_RELA, _DT_RELASZ, _DT_STRSZ, _DT_JMPREL = 2, 5, 6, 7, 8, 10, 23
_DT_RELACOUNT = 0x6FFFFFF9
_DYNAMIC_ENTRY, _RELOCATION, _SYMBOL = struct.Struct("qQ"), struct.Struct("QQq"), struct.Struct("I20x")


class _LinkMap(ctypes.Structure):
    _fields_ = (("base", ctypes.c_size_t), ("name", ctypes.c_char_p), ("dynamic", ctypes.c_size_t))


def find_import_slots(library_name: str, symbol_name: str) -> list[ctypes.c_void_p]:
    """Return the entries of the library's global offset table for `symbol_name`, made writable.

    The list is empty if the library is not loaded, does not import the symbol, or is not 64-bit ELF.
    """
    if sys.platform != "linux" or ctypes.sizeof(ctypes.c_void_p) != 8:
        return []
    try:
        library = ctypes.CDLL(library_name, os.RTLD_NOLOAD | os.RTLD_LAZY)
    except OSError:
        return []
    libc, link_map = ctypes.CDLL(None), ctypes.POINTER(_LinkMap)()
    if libc.dlinfo(ctypes.c_void_p(library._handle), _RTLD_DI_LINKMAP, ctypes.byref(link_map)):
        return []
    addresses = _find_relocations(link_map.contents, symbol_name.encode() + b"\0")
    return [ctypes.c_void_p.from_address(address) for address in addresses if _make_writable(libc, address)]


def _find_relocations(link_map: _LinkMap, name: bytes) -> Iterator[int]:
    base, tags = link_map.base, dict(_read_dynamic_section(link_map.dynamic))

    def get_address(tag: int) -> int:
        # glibc adds the load address to these entries, and musl does not.
        return tags[tag] if tags[tag] >= base else int(base + tags[tag])

    names, symbols = get_address(_DT_STRTAB), get_address(_DT_SYMTAB)
    string_table = _view(names, tags[_DT_STRSZ])
    # The relative relocations come first, and refer to no symbol.
    tables = (_DT_JMPREL, _DT_PLTRELSZ, 0), (_DT_RELA, _DT_RELASZ, tags.get(_DT_RELACOUNT, 0) * _RELOCATION.size)
    for address_tag, size_tag, start in (table for table in tables if table[0] in tags):
        relocations = list(_RELOCATION.iter_unpack(_view(get_address(address_tag), tags[size_tag])[start:]))
        symbol_table = _view(symbols, (max((info for _, info, _ in relocations), default=0) >> 32) * _SYMBOL.size + 4)
        name_offsets = symbol_table.cast("I")[:: _SYMBOL.size // 4]
        for offset, info, addend in relocations:
            name_offset = name_offsets[info >> 32]
            if string_table[name_offset : name_offset + len(name)] == name and not addend:
                yield base + offset


def _read_dynamic_section(address: int) -> Iterator[tuple[int, int]]:
    while (entry := _DYNAMIC_ENTRY.unpack(ctypes.string_at(address, _DYNAMIC_ENTRY.size)))[0]:
        yield entry
        address += _DYNAMIC_ENTRY.size


def _view(address: int, size: int) -> memoryview:
    return memoryview((ctypes.c_ubyte * size).from_address(address)).cast("B")


def _make_writable(libc: ctypes.CDLL, address: int) -> bool:
    """A library that was linked with `-z now` has a read-only table."""
    page = ctypes.c_void_p(address - address % mmap.PAGESIZE)
    return not libc.mprotect(page, ctypes.c_size_t(mmap.PAGESIZE), mmap.PROT_READ | mmap.PROT_WRITE)

"""From a line or a generated name back to the Python function, by the source alone."""

from __future__ import annotations

import ast
import functools
import linecache
from collections.abc import Iterator
from types import CodeType
from typing import NamedTuple


class Function(NamedTuple):
    name: str
    """With its class, and the functions around it."""
    line: int
    """Of `def`."""
    lines: range
    is_kernel: bool


def function_at(file: str, line: int) -> Function | None:
    """The kernel that holds this line, or else the innermost function."""
    around = [each for each in _functions("".join(linecache.getlines(file))) if line in each.lines]
    return next((each for each in around if each.is_kernel), around[-1] if around else None)


def line_of_def(code: CodeType) -> int:
    """A code object begins at its first decorator."""
    found = function_at(code.co_filename, code.co_firstlineno)
    return found.line if found and found.name.rpartition(".")[2] == code.co_name else code.co_firstlineno


def kernel_named(symbol: str, file: str, line: int) -> str | None:
    """Given a line of the kernel, which may lie in a function that it calls. A name prefix can replace all its name."""
    if (around := function_at(file, line)) and around.is_kernel:
        return around.name
    kernels = (each.name for each in _functions("".join(linecache.getlines(file))) if each.is_kernel)
    return max((name for name in kernels if f"_{name.rpartition('.')[2]}_" in symbol), key=len, default=None)


@functools.lru_cache(16)
def _functions(source: str) -> list[Function]:
    try:
        return list(_inside(ast.parse(source), ""))
    except (SyntaxError, ValueError):
        return []


def _inside(parent: ast.AST, prefix: str) -> Iterator[Function]:
    for node in ast.iter_child_nodes(parent):
        if isinstance(node, ast.FunctionDef):
            first = min((each.lineno for each in node.decorator_list), default=node.lineno)
            is_kernel = any(ast.unparse(each).partition("(")[0].endswith("kernel") for each in node.decorator_list)
            yield Function(prefix + node.name, node.lineno, range(first, (node.end_lineno or 0) + 1), is_kernel)
        if isinstance(node, (ast.FunctionDef, ast.ClassDef)):
            yield from _inside(node, f"{prefix}{node.name}.")
        elif not isinstance(node, ast.expr):
            yield from _inside(node, prefix)

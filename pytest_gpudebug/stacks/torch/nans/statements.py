"""The user's statement that raised, and the earlier lines that it depends on."""

from __future__ import annotations

import ast
import linecache
import re
from collections.abc import Iterable
from types import FrameType
from typing import Any

from ....locations import Frame

_SIMPLE = (ast.Assign, ast.AugAssign, ast.AnnAssign, ast.Expr)


class Statement:
    def __init__(self, frame: FrameType, line: int) -> None:
        self._locals, self._file = frame.f_locals, frame.f_code.co_filename
        try:
            tree = ast.parse("".join(linecache.getlines(self._file)))
        except SyntaxError:
            tree = ast.parse("")
        statements = [node for node in ast.walk(tree) if isinstance(node, ast.stmt)]
        earlier = (each for each in statements if frame.f_code.co_firstlineno < each.lineno < line)
        self._earlier = sorted((each for each in earlier if isinstance(each, _SIMPLE)), key=lambda each: -each.lineno)
        around = [node for node in statements if (self._file, line) in self._lines([node])]
        node = around[-1] if around else ast.Pass(lineno=line, end_lineno=line)
        self.gives_up = isinstance(node, ast.Raise) or bool(re.match(r"\w+\.fail\(|assert False", ast.unparse(node)))
        guard = next((each.test for each in around[-2:-1] if self.gives_up and isinstance(each, ast.If)), None)
        self._condition = guard or (node.test if isinstance(node, ast.Assert) else node)
        self.text = ast.unparse(self._condition)
        parts: list[ast.expr] = [each for each in ast.walk(node) if isinstance(each, ast.JoinedStr)]
        if isinstance(node, ast.Assert) and node.msg and not isinstance(node.msg, ast.Constant):
            parts = [node.msg]
        self.message = "" if guard else " ".join(map(ast.unparse, parts))
        """Code on the condition's lines that only builds the error's text."""

    def deciding_lines(self) -> set[Frame]:
        """Those of its condition, and where that tests one number, those that assigned the number."""
        names = self._names(self._condition)
        if len(names) != 1 or not isinstance(self._locals[min(names)], (int, float)):
            return self._lines([self._condition])
        assigned = [each for each in self._earlier if ast.unparse(each).startswith(f"{min(names)} = ")]
        return self._lines([self._condition, *assigned[:1]])

    def feeding_lines(self) -> set[Frame]:
        """Those of its condition, and of every earlier statement that may have changed what the condition names."""
        nodes, names = [self._condition], self._names(self._condition)
        for statement in self._earlier:
            targets = statement.targets if isinstance(statement, ast.Assign) else [statement]
            if any(names & self._names(each) for each in targets):
                nodes.append(statement)
                names |= self._names(statement)
        return self._lines(nodes)

    def values(self) -> list[Any]:
        """What its names stand for, and the parts of an assert that pytest has kept."""
        names = self._names(self._condition)
        return [value for name, value in self._locals.items() if name in names or name.startswith("@py_")]

    def _names(self, tree: ast.AST) -> set[str]:
        return {node.id for node in ast.walk(tree) if isinstance(node, ast.Name) and node.id in self._locals}

    def _lines(self, nodes: Iterable[Any]) -> set[Frame]:
        return {(self._file, line) for node in nodes for line in range(node.lineno, node.end_lineno + 1)}

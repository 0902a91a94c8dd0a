"""Cuts some statements out of a saved program. What they need of the rest becomes an input, with its real value."""

from __future__ import annotations

import builtins
import dataclasses
import math
import operator
import re
import string
from typing import Any

import torch
import torch.utils.checkpoint

from .. import tensors
from .arguments import Arguments
from .literals import Unwritable, literal
from .programs import Program, Recipe, Statement
from .scripts import Draft


class Excerpt:
    def __init__(self, recipe: Recipe) -> None:
        self._recipe, self._program = recipe, Program.load(recipe.program)
        self._kept = self._statements()
        self._made = {statement.name for statement in self._kept}
        self.saved: dict[str, Any] = {}
        self.eps = 0.0
        """The rounding unit of the narrowest float among the kept values."""
        self._tensors: set[str] = set()
        self._written: set[str] = set()
        self._raises: str | None = None
        self._draws = False
        self.calls = [self._arguments(file) for file in recipe.calls]
        self.draft = self._draft()

    def _statements(self) -> list[Statement]:
        keep, kept = set(self._recipe.keep), []
        self._stand_ins: dict[str, str] = {}
        for statement in self._program.statements:
            if statement.name in self._recipe.skip and statement.like:
                self._stand_ins[statement.name] = self._stand_ins.get(statement.like, statement.like)
            elif statement.name in keep or (statement.unpacks and statement.uses[0] in keep):
                keep.add(statement.name)
                uses = {use: self._stand_ins.get(use, use) for use in statement.uses}
                code = string.Template(statement.code).substitute({old: f"${{{new}}}" for old, new in uses.items()})
                for old, new in self._recipe.sizes:
                    code = re.sub(rf"(?<![\w.]){old}(?![\w.])", str(new), code)
                contexts = statement.contexts * self._recipe.blocks
                kept.append(dataclasses.replace(statement, code=code, uses=list(uses.values()), contexts=contexts))
        return kept

    def _arguments(self, file: str) -> Arguments:
        """Run the program eagerly as far as the excerpt goes, and take each input when it is first used."""
        arguments, kept = Arguments(self._recipe, self.saved), {each.name: each for each in self._kept}
        torch.manual_seed(0)
        values = torch.load(file, weights_only=True)
        # The program may write to a tensor that was no leaf before it was saved.
        values |= {name: tensors.non_leaf(each) for name, each in values.items() if _is_plain_source(each)}
        statements = self._program.statements
        last_use = {use: statement.name for statement in statements for use in statement.uses}
        wanted = {use for statement in self._kept for use in statement.uses}
        versions, self._raises = {}, None
        for statement in statements[: 1 + max(n for n, each in enumerate(statements) if each.name in kept)]:
            for use in kept[statement.name].uses if statement.name in kept else ():
                if use not in self._made and use not in arguments.values:
                    if use not in values:
                        raise Unwritable(f"the value of {use} cannot be saved as plain tensors")
                    arguments.add(use, values[use])
                    versions[use] = tensors.version(values[use])
            before = tensors.random_state()
            try:
                values[statement.name] = self._evaluate(statement, values)
            except Exception as error:
                if statement.name in kept and all(use in values for use in statement.uses):
                    self._raises = self._raises or _builtin_name(error)
            if statement.name in kept:
                self._draws |= tensors.drew_since(before)
                self._note(statement.name, [values.get(name) for name in (statement.name, *statement.uses)])
            for use in set(statement.uses) - wanted:
                if last_use[use] == statement.name:
                    values.pop(use, None)
        self._written |= {
            name for name, version in versions.items() if tensors.version(arguments.values[name]) != version
        }
        return arguments

    def _evaluate(self, statement: Statement, values: dict[str, Any]) -> Any:
        scope = {
            "__name__": "excerpt",
            "torch": torch,
            "math": math,
            "operator": operator,
            **{use: values[use] for use in statement.uses},
        }
        code = string.Template(statement.code).substitute({use: use for use in statement.uses})
        contexts = ", ".join(["torch.enable_grad()", *self._program.contexts, *statement.contexts])
        exec("\n".join([*statement.helpers, f"with {contexts}: {'results = ' * (not statement.assigns)}{code}"]), scope)
        return scope.get("results")

    def _note(self, name: str, values: list[Any]) -> None:
        if isinstance(values[0], torch.Tensor):
            self._tensors.add(name)
        floats = [each for each in tensors.among(values) if each.is_floating_point() or each.is_complex()]
        self.eps = max([self.eps, *(torch.finfo(each.dtype).eps for each in floats)])

    def _outputs(self) -> list[str]:
        program, inside = self._program, self._made | self._stand_ins.keys()
        outside = {use for each in program.statements if each.name not in inside for use in each.uses}
        wanted = {self._stand_ins.get(name, name) for name in (*outside, *program.outputs)}
        # Nothing can be expected of memory that no op has filled.
        used = {use for statement in self._kept for use in statement.uses}
        return [
            each.name
            for each in self._kept
            if each.name in wanted
            and (each.name in self._tensors or each.name in program.outputs or (self._raises and each.ops))
            and (each.name in used or not re.search(r"empty\w*\(", each.code))
        ]

    def _draft(self) -> Draft:
        draft = Draft(self._kept, self._outputs(), raises=self._raises, draws=self._draws)
        values = self.calls[-1].values
        for name, value in list(values.items()):
            if isinstance(value, torch.Tensor):
                draft.tensors.append(name)
                draft.sources += [name] * (value.requires_grad and self._recipe.needs_grad)
            elif not (self._recipe.dynamic and name in self._program.dynamic):
                text = literal(dict(self._recipe.sizes).get(value, value) if type(value) is int else value)
                draft.constants[name] = f"({text})" if text.startswith("-") else text
                for call in self.calls:
                    del call.values[name]
        draft.arguments = list(values)
        draft.written = [name for name in draft.sources if name in self._written and not values[name].is_leaf]
        draft.calls = [call.lines(draft.sources, self._program.dynamic) for call in self.calls]
        return draft


def _is_plain_source(value: Any) -> bool:
    return type(value) is torch.Tensor and value.requires_grad and tensors.is_plain(value)


def _builtin_name(error: Exception) -> str:
    return next(str(kind.__name__) for kind in type(error).__mro__ if getattr(builtins, kind.__name__, None) is kind)

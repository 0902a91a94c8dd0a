"""The text of a reproducer. Imports no torch."""

from __future__ import annotations

import itertools
import re
import string
import textwrap
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field

from .programs import DATA, SAME_DRAWS, Recipe, Statement

_LOCALS = ("function", "outputs", "results", "saved", "sources", "ends", "weights", "tensors")
RESERVED = ("torch", "math", "operator", "os", "sys", "f", "run", "main", "inputs", *_LOCALS)

AUTOGRAD_FUNCTION = """class {}(torch.autograd.Function):
    @staticmethod
    def forward(ctx, *args):
        outputs, ctx.saved = {}(*args)
        return outputs

    @staticmethod
    def backward(ctx, *gradients):
        return {}(*gradients, *ctx.saved)\
"""

_ASPECTS = {
    "aliases": [
        'results["requires_grad"] = [y.requires_grad for y in outputs]',
        "tensors = [y.untyped_storage().data_ptr() for y in (*outputs, {tensors})]",
        'results["shares memory with"] = [tensors.index(y) for y in tensors]',
    ],
    "signs of zero": ['results["negative zeros"] = [y.signbit() & (y == 0) for y in outputs]'],
    "strides": ['results["strides"] = [y.stride() for y in outputs]'],
}


@dataclass
class Draft:
    """All that a script says, once its inputs are known."""

    statements: list[Statement]
    outputs: list[str]
    arguments: list[str] = field(default_factory=list)
    tensors: list[str] = field(default_factory=list)
    sources: list[str] = field(default_factory=list)
    """The arguments that need gradients."""
    written: list[str] = field(default_factory=list)
    """The sources that the function writes to, which autograd refuses for a leaf."""
    constants: dict[str, str] = field(default_factory=dict)
    calls: list[list[str]] = field(default_factory=list)
    """For each call, the lines that make its arguments."""
    raises: str | None = None
    """The exception with which eager refuses these inputs."""
    draws: bool = False
    tolerance: float = 0.0


def function(
    name: str,
    arguments: Sequence[str],
    statements: Sequence[Statement],
    outputs: Sequence[str],
    constants: Mapping[str, str] | None = None,
    result: str = "",
) -> str:
    texts = {use: use for statement in statements for use in statement.uses} | dict(constants or {})
    needed, lines = {*outputs, *texts}, []
    for contexts, group in itertools.groupby(statements, lambda statement: statement.contexts):
        block = [
            f"{each.name} = " * (each.name in needed and not each.assigns)
            + string.Template(each.code).substitute(texts)
            for each in group
            if each.name in needed or not each.unpacks
        ]
        lines += _under(contexts, block) if block else []
    helpers = dict.fromkeys(helper for statement in statements for helper in statement.helpers)
    result = result or f"({', '.join(outputs)}{',' * (len(outputs) == 1)})"
    return "\n\n\n".join([*helpers, _define(name, arguments, [*lines, f"return {result}"])])


def script(recipe: Recipe, draft: Draft) -> str:
    makers = ["inputs"] if len(draft.calls) == 1 else [f"inputs_of_call_{n + 1}" for n in range(len(draft.calls))]
    returned = f"return [{', '.join(draft.arguments)}]"
    parts = [
        "\n".join(recipe.settings),
        function("f", draft.arguments, draft.statements, draft.outputs, draft.constants),
        *(_define(name, [], [*lines, returned]) for name, lines in zip(makers, draft.calls, strict=True)),
        _define("run", ["function", *draft.arguments], _run(recipe, draft)),
        _define("main", ["backend"], _main(recipe, draft, makers)),
        f'if __name__ == "__main__":\n    main(sys.argv[1] if sys.argv[1:] else {_quoted(recipe.backend)})',
    ]
    body = "\n\n\n".join(filter(None, parts))
    return _header(recipe, body) + "\n" * (2 if recipe.settings else 3) + body + "\n"


def _header(recipe: Recipe, body: str) -> str:
    used = [name for name in ("math", "operator", "os", "sys") if re.search(rf"(?<![\w.]){name}\.", body)]
    environ = ["os.environ[{}] = {}".format(*map(_quoted, each.split("=", 1))) for each in recipe.environ]
    modules = re.findall(r"\btorch\.(?:_\w+\.config|utils\.checkpoint|_dynamo(?=\.maybe))", body)
    blocks = [
        [f'"""A fault under torch.compile: `python repro.py` fails, and `python repro.py {recipe.control}` passes."""'],
        [f"import {name}" for name in sorted({*used, *["os"] * bool(environ)})],
        environ,
        [f"import {name}" for name in sorted({"torch", *modules, *filter(None, [recipe.package])})],
    ]
    return "\n\n".join("\n".join(block) for block in blocks if block)


def _run(recipe: Recipe, draft: Draft) -> list[str]:
    backward = recipe.backward and draft.sources
    tensors = ", ".join(draft.tensors)
    lines = [f"sources = [{', '.join(draft.sources)}]"] if backward else []
    lines += [f"{name} = {name}.clone()" for name in draft.written]
    lines += ["torch.manual_seed(0)"] * draft.draws
    lines += _under(recipe.contexts, [f"outputs = function({', '.join(draft.arguments)})"])
    lines += [f'results = {{"outputs": outputs, "inputs afterwards": [{tensors}]}}']
    lines += [line.format(tensors=tensors) for line in _ASPECTS.get(recipe.aspect, ())]
    if backward:
        lines += [
            f"ends = [y for y in ({', '.join(['*outputs', *draft.written])},) if getattr(y, 'requires_grad', False)]"
            if draft.written
            else 'ends = [y for y in outputs if getattr(y, "requires_grad", False)]',
            "torch.manual_seed(1)",
            "weights = [torch.randn(y.shape).to(y) for y in ends]",
            'results["gradients"] = torch.autograd.grad(ends, sources, weights, materialize_grads=True)',
        ]
    return [*lines, "return results"]


def _main(recipe: Recipe, draft: Draft, makers: list[str]) -> list[str]:
    is_static = not recipe.dynamic and len(makers) > 1
    dynamic = ", dynamic=True" if recipe.dynamic == "all" else ", dynamic=False" if is_static else ""
    maker = makers[0] if len(makers) == 1 else "inputs"
    check = [f"expected = run(f, *{maker}())"]
    if recipe.repeats:
        check += ["# Corrupted memory may take a few calls to show.", f"for _ in range({recipe.repeats}):"]
        check += [f"    run(compiled, *{maker}())"]
    check += [
        f"actual = run(compiled, *{maker}())",
        f"torch.testing.assert_close(actual, expected, rtol=0, atol={draft.tolerance:g}, equal_nan=True)",
    ]
    if draft.draws and SAME_DRAWS not in recipe.settings:
        check = ["# Compiled code draws other random numbers, so there is nothing to compare."]
        check += [f"run(compiled, *{maker}())"]
    if draft.raises:
        lines = [f"run(compiled, *{earlier}())" for earlier in makers[:-1]]
        lines += [
            'for name, function in (("eager", f), ("the compiled function", compiled)):',
            "    try:",
            f"        run(function, *{makers[-1]}())",
            f"    except {draft.raises} as error:",
            '        print(name, "raises", repr(error), flush=True)',
            "    else:",
            f'        raise AssertionError(name + " does not raise {draft.raises}")',
        ]
    else:
        lines = check if len(makers) == 1 else [f"for inputs in ({', '.join(makers)}):", *_indented(check)]
    options = (
        f'options = {{"target": {_quoted(recipe.target or "")}}} if backend == {_quoted(recipe.backend)} else None'
    )
    more = dynamic + ", options=options" * bool(recipe.target)
    compiles = f"compiled = torch.compile(f, backend=backend, fullgraph=True{more})"
    return [*[options] * bool(recipe.target), compiles, *lines, 'print("passed")']


def load_line() -> str:
    return f'saved = torch.load(os.path.join(os.path.dirname(__file__), "{DATA}"), weights_only=True)'


def _define(name: str, arguments: Sequence[str], lines: Iterable[str]) -> str:
    return "\n".join([f"def {name}({', '.join(arguments)}):", *_indented(lines)])


def _under(contexts: Sequence[str], lines: list[str]) -> list[str]:
    return [f"with {', '.join(contexts)}:", *_indented(lines)] if contexts else lines


def _indented(lines: Iterable[str]) -> list[str]:
    return [textwrap.indent(line, "    ") for line in lines]


def _quoted(text: str) -> str:
    return f'"{text}"' if re.fullmatch(r"[\w.,:+ -]*", text, re.ASCII) else ascii(text)

"""NVIDIA's CuTe DSL, seen from inside. Only `settings` and `builds` load it."""

import sys

DSL = "cutlass.base_dsl.dsl"
PREFIXES = ("CUTE_DSL_", "CUTE_EXPERIMENTAL_DSL_")
"""Of the variables. Each of the two DSL objects reads its own."""
FOLDER = "cute"
"""In a test's evidence."""
ARTIFACTS = ("ir", "ir-debug", "ptx", "cubin", "sass")
ALL_DIAGNOSTICS = "warnings,remarks"


def is_loaded() -> bool:
    return DSL in sys.modules


def variables(name: str, value: str) -> dict[str, str]:
    return {prefix + name: value for prefix in PREFIXES}

"""Ways around a compiler fault that a user can apply. None is offered until a trial passes with it."""

from __future__ import annotations

import re
from typing import Any

from ...trials.spec import Step

Option = tuple[str, Any]

SAME_RANDOM_NUMBERS: Option = ("fallback_random", True)
SAME_ROUNDING: Option = ("emulate_precision_casts", True)
STRICT_NUMERICS: Option = ("numerics", "strict")
NO_FUSION: Option = ("max_fusion_size", 1)
NO_CUDA_GRAPHS: Option = ("triton.cudagraphs", False)
NO_PATTERNS: Option = ("pattern_matcher", False)
MORE_RECOMPILES = "import torch._dynamo\ntorch._dynamo.config.recompile_limit = 64"

# Parts of Inductor that belong to no single op or pass, by the subsystem that a finding names.
SETTINGS: dict[str, Option] = {
    "pattern_matcher": NO_PATTERNS,
    "fusion": NO_FUSION,
    "buffer_reuse": ("allow_buffer_reuse", False),
    "inplace_buffers": ("inplace_buffers", False),
    "layout_optimization": ("layout_optimization", False),
    "padding": ("comprehensive_padding", False),
    "freezing": ("freezing", False),
    "autotuning": ("max_autotune", False),
    "cpp_wrapper": ("cpp_wrapper", False),
    "nested_reduction": ("triton.nested_reduction", False),
    "scalar_accumulators": ("triton.scalar_accumulators", False),
    "fp_fusion": ("triton.enable_fp_fusion", False),
}
OPTIONAL_NAMES = ("disabled_passes", STRICT_NUMERICS[0], *(name for name, _ in SETTINGS.values()))
"""A trial reports which of these do not apply, so that no other trial is spent on them."""
# In C++ kernels, strict numerics add nothing to SAME_ROUNDING.
TRITON_ONLY_NAMES = (STRICT_NUMERICS[0], *(name for name in OPTIONAL_NAMES if name.startswith("triton.")))


def describe(option: Option) -> str:
    return f"torch.compile(..., options={dict([option])!r})"


def eager_kernel(step: Step) -> str | None:
    """Code that makes Inductor call ATen's own kernel for the op, wherever it is used."""
    if step.overload is None:
        return None
    return (
        "import torch\n"
        "from torch._inductor import decomposition, lowering\n"
        f"op = torch.ops.{step.overload}\n"
        "decomposition.decompositions.pop(op, None)\n"
        "lowering.make_fallback(op, warn=False, override_decomp=True)\n"
        'torch.compiler.config.cache_key_tag += f"eager {op}"  # or the cached graph is used'
    )


def without_rewrite(step: Step, passes: list[Step]) -> list[Option]:
    """Options that may switch off a pass or pattern, the narrowest first."""
    if step.label and step.label.startswith("pattern"):
        around = [each for each in passes if each.subsystem == step.subsystem and not each.depth]
        names = [_pass_name(each) for each in around if (step.file, step.line) in each.touches]
        return [*[("disabled_passes", name) for name in names if "pattern" in name][:1], NO_PATTERNS]
    name = _pass_name(step)
    if "custom" in name:
        return [(name, None)]
    if step.depth or name == "group_batch_fusion_passes":
        return [(f"{str(step.subsystem).removesuffix('_passes')}_fusion_options", {})]
    return [("disabled_passes", name), NO_PATTERNS]


def _pass_name(step: Step) -> str:
    return re.sub(r"^pass | \(.*", "", step.label or "")

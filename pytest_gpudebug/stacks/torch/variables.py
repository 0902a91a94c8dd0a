"""Variables that people set in the belief that torch reads them, and what to use instead. Imports no torch."""

from __future__ import annotations

import difflib
import re
from collections.abc import Mapping

_NOT_READ = {
    "TORCH_USE_DETERMINISTIC_ALGORITHMS": "--gpudebug=deterministic, or torch.use_deterministic_algorithms(True)",
    "TORCH_WARN_ALWAYS": "the setting warn_always, or torch.set_warn_always(True)",
    "TORCH_DISABLE_AUTOGRAD_FALLBACK": "the setting autograd_fallback, or torch._C._set_autograd_fallback_mode",
    "TORCHINDUCTOR_TRITON_DEBUG_SYNC_KERNEL": "--gpudebug=blocking, or Inductor's config triton.debug_sync_kernel",
    "TORCHINDUCTOR_AUTOTUNE_LOCAL_CACHE": "Inductor's config autotune_local_cache, which is on by default",
    "TORCH_INDUCTOR_LOG_KERNELS": "--gpudebug=compile, or TORCH_LOGS=output_code",
    "TORCH_CUDNN_V8_API_ENABLED": "nothing, as v8 is the default; TORCH_CUDNN_V8_API_DISABLED=1 turns it off",
    "KINETO_DAEMON_INIT_DELAY_S": "KINETO_USE_DAEMON to connect to a daemon; there is no delay to set",
    "TORCH_USE_CUDA_DSA": "PYTORCH_USE_CUDA_DSA, in a torch that was built with this macro",
}


_OFTEN_TYPED = (
    *("CUDA_LAUNCH_BLOCKING", "CUDA_VISIBLE_DEVICES", "CUBLAS_WORKSPACE_CONFIG", "PYTORCH_CUDA_ALLOC_CONF"),
    *("PYTORCH_NO_CUDA_MEMORY_CACHING", "TORCH_LOGS", "TORCH_TRACE", "TORCH_COMPILE_DEBUG", "TORCHDYNAMO_VERBOSE"),
    *("TORCHINDUCTOR_CACHE_DIR", "TORCHINDUCTOR_MAX_AUTOTUNE", "TORCH_SHOW_CPP_STACKTRACES", "TORCH_DISTRIBUTED_DEBUG"),
)


def mistyped(environ: Mapping[str, str]) -> dict[str, str]:
    """Names within about a letter of a real one."""
    close = {name: difflib.get_close_matches(name.upper(), _OFTEN_TYPED, 1, 0.94) for name in environ}
    return {name: f"looks like a slip for {real[0]}" for name, real in close.items() if real and real[0] != name}


def idle(environ: Mapping[str, str]) -> dict[str, str]:
    """For each variable that does not do what it seems to: what is wrong, and the real name."""
    found = {name: f"does nothing. Use {_NOT_READ[name]}" for name in environ if name in _NOT_READ}
    if "structured" in re.split(r"[\s,+-]+", environ.get("TORCH_LOGS", "")):
        found["TORCH_LOGS"] = "has no log called structured, and makes `import torch` raise. Use TORCH_TRACE=DIR"
    if not re.fullmatch(r"\s*\d*\s*", environ.get("KINETO_LOG_LEVEL", "")):
        found["KINETO_LOG_LEVEL"] = "takes a number, from 0 (everything) to 5, and reads a word as 0"
    if "PYTORCH_ALLOC_CONF" in environ and "PYTORCH_CUDA_ALLOC_CONF" in environ:
        found["PYTORCH_ALLOC_CONF"] = "does nothing while PYTORCH_CUDA_ALLOC_CONF is set too"
    if environ.get("TORCH_CUDA_SANITIZER", "").strip() == "0":
        found["TORCH_CUDA_SANITIZER"] = "switches the sanitizer on even with the value 0. Unset it"
    return found

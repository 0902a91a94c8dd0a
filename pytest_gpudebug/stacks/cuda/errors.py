"""What CUDA's errors say about the context."""

from __future__ import annotations

import re

_FROM_CUDA = re.compile(
    r"(CUDA|HIP|cuDNN|cuFFT|cusolver) (driver )?error|Triton Error \[(CUDA|HIP)\]|"
    r"(error: )?(CUDA_ERROR_|cudaError[A-Z])"
)
_BAD_ACCESS = re.compile(
    r"illegal.?(memory access|address)|misaligned.?address|(invalid|global/shared).?address.?space", re.IGNORECASE
)
# After these, every call in the process fails. Each line matches one error's description and enum names.
_STICKY_PATTERNS = (
    _BAD_ACCESS.pattern,
    "device-side assert|error_?assert",
    "illegal.?instruction",
    "launch.?failure|error_launch_failed",
    "launch.?timed? ?out",
    "hardware.?stack",
    "invalid program counter|error_?invalid_?pc",
    "uncorrectable",
    "invalid access of peer GPU memory|error_?contained",
    "tensor memory not completely freed|tensor_?memory_?leak",
    "MPS client has been terminated|mps_?client_?terminated",
    "in external entity outside of CUDA|error_?external_?device",
)
_STICKY = re.compile("|".join(_STICKY_PATTERNS), re.IGNORECASE)
# A library gives these for an earlier kernel's fault too.
_SECOND_HAND = re.compile(
    r"CU[A-Z]+_STATUS_(EXECUTION_FAILED|INTERNAL_ERROR|MAPPING_ERROR|NOT_INITIALIZED)|CUFFT_EXEC_FAILED"
)


def is_from_cuda(message: str) -> bool:
    return bool(_FROM_CUDA.match(message))


def kills_context(message: str) -> bool:
    return is_from_cuda(message) and bool(_STICKY.search(message))


def may_be_late(message: str) -> bool:
    """Whether it may come from a kernel that an earlier line launched."""
    return kills_context(message) or (is_from_cuda(message) and bool(_SECOND_HAND.search(message)))


def calls_for_memcheck(message: str) -> bool:
    # A bad access to shared memory shows as a launch failure.
    return bool(_BAD_ACCESS.search(message)) or "unspecified launch failure" in message

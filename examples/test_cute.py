"""pytest examples/test_cute.py    (needs the extra cute, and no GPU)"""

import cutlass
import cutlass.cute as cute
import pytest
from cutlass.cute.runtime import make_fake_compact_tensor, make_fake_stream
from cutlass.experimental import primitives


@cute.kernel
def handover_kernel():
    ready = cutlass.Array(cutlass.Int64, 1, space=cutlass.AddressSpace.smem, alignment=8)
    if primitives.elect_sync():
        primitives.mbarrier_init(ready, 1)
    primitives.fence_mbarrier_init()
    primitives.barrier_cta_sync(0)
    primitives.mbarrier_arrive(ready)
    primitives.mbarrier_try_wait_parity(ready, 0, time_limit=1000)


@cute.jit
def handover(stream):
    handover_kernel().launch(grid=(1, 1, 1), block=(64, 1, 1), stream=stream)


def test_handover(cute_debug):
    """All 64 threads arrive at a barrier that expects one. Without the fixture, this compiles in silence."""
    cute.compile(handover, make_fake_stream())


@cute.kernel
def mirror_kernel(x: cute.Tensor):
    thread, _, _ = cute.arch.thread_idx()
    window = [x[thread + 7 * step] for step in range(96)]
    cute.arch.sync_threads()
    for step in cutlass.range_constexpr(96):
        x[thread + 5 * step] = window[95 - step] * window[step]


@cute.jit
def mirror(x: cute.Tensor, stream):
    mirror_kernel(x).launch(grid=(1, 1, 1), block=(1024, 1, 1), stream=stream)


@pytest.mark.gpudebug(max_spill_bytes=0, arch="sm_90a")
def test_mirror_does_not_spill():
    """96 values are alive at once, in 32 registers."""
    tight = "--ptxas-options '--maxrregcount=32 --override-directive-values'"
    cute.compile(mirror, make_fake_compact_tensor(cutlass.Float32, (4096,)), make_fake_stream(), options=tight)

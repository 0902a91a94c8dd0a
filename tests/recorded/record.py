"""Records real failures on a CUDA device, for the tests that run without one: python record.py FOLDER"""

import concurrent.futures
import json
import pickle
import re
import subprocess
import sys
import tempfile
from pathlib import Path

KERNELS = """import torch, triton, triton.language as tl

@triton.jit
def overrun(out, offset):
    tl.store(out + offset + tl.arange(0, 32), 1.0)

x = torch.ones(32, device="cuda")
"""
FAULTS = {
    "device_assert": "x[torch.tensor([99], device='cuda')]",
    "illegal_access": "overrun[(1,)](x, 2**40)",
    "misaligned": "overrun[(1,)](triton.reinterpret(x.view(torch.uint8)[1:], tl.float32), 0)",
    "out_of_memory": "torch.empty(2**40, device='cuda')",
    "cublas_after_assert": "x[torch.tensor([99], device='cuda')]; x.outer(x) @ x.outer(x)",
    "no_deterministic_form": "torch.use_deterministic_algorithms(True); x.histc()",
}
CATCH = """
import json
try:
    {}
    torch.cuda.synchronize()
except Exception as error:
    print(json.dumps([type(error).__name__, str(error)]))
"""
OOM = """import sys, torch
torch.cuda.set_per_process_memory_fraction(2**28 / torch.cuda.mem_get_info()[1])
torch.cuda.memory._record_memory_history(stacks="python", max_entries=200)
torch._C._cuda_attach_out_of_memory_observer(lambda *args: torch.cuda.memory._dump_snapshot("oom.pickle"))
model = torch.nn.Linear(1024, 1024, device="cuda")
kept = []
while True:
    kept.append(model(torch.ones(4096, 1024, device="cuda")).relu())
"""


def anonymous(text):
    return re.sub(r"/tmp/\w+/|(?:/[\w.-]+)+/(?=site-packages)", "", text)


def run(folder, name, source, *before):
    (folder / f"{name}.py").write_text(source)
    return subprocess.run([*before, sys.executable, f"{name}.py"], cwd=folder, capture_output=True, text=True)


def main(out, folder):
    def fault(name):
        done = run(folder, name, KERNELS + CATCH.format(FAULTS[name]))
        kind, message = json.loads(done.stdout.splitlines()[-1]) if done.stdout else (None, None)
        return {"kind": kind, "message": message, "stderr": done.stderr[:2000]}

    memcheck = ("env", "PYTORCH_NO_CUDA_MEMORY_CACHING=1", "compute-sanitizer", "--print-limit=2")
    source = KERNELS + "overrun[(1,)](x, 30)\ntorch.cuda.synchronize()"
    with concurrent.futures.ThreadPoolExecutor(8) as pool:
        log = pool.submit(run, folder, "memcheck", source, *memcheck)
        pool.submit(run, folder, "oom", OOM)
        faults = dict(zip(FAULTS, pool.map(fault, FAULTS), strict=True))
    (out / "faults.json").write_text(anonymous(json.dumps(faults, indent=1)) + "\n")
    (out / "memcheck.txt").write_text(anonymous(log.result().stdout))
    snapshot = pickle.loads((folder / "oom.pickle").read_bytes())
    (out / "oom-snapshot.json").write_text(anonymous(json.dumps(snapshot)) + "\n")


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        main(Path(sys.argv[1]), Path(scratch))

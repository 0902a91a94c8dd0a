"""A compiled model against eager. MODEL names it, and FAULT the pass in which Inductor's C++ gets one wrong op."""

import os

import networks
import torch
import torch.nn.functional as F
from torch._inductor import config
from torch._inductor.codegen import cpp


def cos(x):
    return f"{x}.sin()"


if os.environ["FAULT"] == "forward":
    config.cpp.inject_log1p_bug_TESTING_ONLY = "accuracy"
else:
    cpp.CppVecOverrides.cos = staticmethod(cos)


def test_model():
    torch.manual_seed(0)
    model = getattr(networks, os.environ["MODEL"])().eval()
    x, labels = model.inputs()
    if os.environ["FAULT"] == "forward":
        with torch.no_grad():
            torch.testing.assert_close(torch.compile(model)(x), model(x), atol=1e-5, rtol=1e-4)
        return
    weights = list(model.parameters())
    got, expected = (torch.autograd.grad(F.cross_entropy(f(x), labels), weights) for f in (torch.compile(model), model))
    assert max(float((mine - theirs).norm() / theirs.norm()) for mine, theirs in zip(got, expected)) < 2e-3

"""A pytest plugin that plants the compiler fault which PLANT names, such as `relu` or `decomposition:sqrt`."""

import os

import torch
from torch._inductor import config, decomposition

aten = torch.ops.aten
kind, _, name = os.environ["PLANT"].partition(":")


def wrong_pass(graph):
    for node in list(graph.nodes):
        if getattr(node.target, "overloadpacket", None) is getattr(aten, name):
            with graph.inserting_after(node):
                shifted = graph.call_function(aten.add.Tensor, (node, 1))
            shifted.meta.update(node.meta)
            node.replace_all_uses_with(shifted, lambda user, shifted=shifted: user is not shifted)


if kind == "decomposition":
    decomposition.decompositions[getattr(aten, name).default] = lambda x: torch.ops.prims.cbrt(x * x) + 0.5
elif kind == "pass":
    config.post_grad_custom_post_pass = wrong_pass
else:
    setattr(config.cpp, f"inject_{kind}_bug_TESTING_ONLY", "accuracy")
# Graphs that were cached without the fault must not hide it.
torch.compiler.config.cache_key_tag = os.environ["PLANT"]

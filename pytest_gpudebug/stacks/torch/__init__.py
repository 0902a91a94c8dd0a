"""torch.compile, seen from inside.

`ops`, `state` and `workarounds` import no torch and serve the pytest run.
The rest runs in trial processes.
"""

# From the top of the ladder down. Each runs less of the compiler than the one before.
BACKENDS = ("inductor", "aot_eager_decomp_partition", "aot_eager", "eager")

# The label of the step that traces an except clause together with the statement that raised.
HANDLER_STEP = "<handler>"

# The errors with which Inductor says that this machine lacks a compiler.
NO_TOOLCHAIN = ("InvalidCxxCompiler", "TritonMissing", "GPUTooOldForTriton")

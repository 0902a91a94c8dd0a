"""NVIDIA's driver and tools, whichever library launches the kernels. Imports no torch."""

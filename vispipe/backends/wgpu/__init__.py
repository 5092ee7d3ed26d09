"""The portable back end: the CPU decodes, and WGSL kernels do the rest on any make of GPU."""

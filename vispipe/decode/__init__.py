"""Turns what callers pass (paths, bytes, PIL images, arrays) into pixels or tensors."""

# Set by the command line. In any other program, process-wide settings are not ours to change.
owns_process = False

"""Reads the headers of inputs, and their pixels on the host."""

# Set by the command line. In any other program, process-wide settings are not ours to change.
owns_process = False

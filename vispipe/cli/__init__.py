"""The command line, and the only user of typer and rich.

`app` is the entry point, which runs one of the `commands`. Those share their `options`, the reading
of `configs`, and the body of a `job`. They print through `terminal`, to the streams of `stdio`.

A command imports what it works with inside its function, so that `--help` needs no NumPy.
"""

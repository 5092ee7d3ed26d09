"""Files whose pages or frames are inputs for an image config: PDFs, TIFFs and videos."""

# The command line's help needs these, and must not wait for NumPy.
DPI = 144
MAX_DPI = 10_000

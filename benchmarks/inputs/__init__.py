"""The files that the benchmarks read, built the same way each time."""

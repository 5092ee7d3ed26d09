"""Runs a program of expressions on the GPU: its generated CUDA, and its launches."""

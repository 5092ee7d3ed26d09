"""The CUDA back end. Only `driver` imports CuPy, and only when a GPU is asked for."""

"""The `vispipe_golden` fixture for pytest."""

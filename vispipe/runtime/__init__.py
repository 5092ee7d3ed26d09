"""Calls, streams of batches, merged requests, and their results."""

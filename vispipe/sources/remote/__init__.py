"""Inputs behind URLs, and what to do when the network fails."""

"""Tools for testing, measuring, drawing and setting up."""

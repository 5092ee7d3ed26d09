"""Where a batch's images lie in its outputs, and the way back for a model's results."""

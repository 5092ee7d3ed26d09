"""`Pipeline.then`: a user's function after each batch."""

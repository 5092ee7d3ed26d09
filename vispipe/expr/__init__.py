"""Value expressions, their meaning, and the programs that they compile to."""

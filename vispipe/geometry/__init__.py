"""Which source pixels make an output, and with which weights."""

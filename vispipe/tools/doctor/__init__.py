"""Examines an installation. Heavy imports wait until they are needed, since any may be broken."""

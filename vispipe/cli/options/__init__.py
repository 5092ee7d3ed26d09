"""The arguments and options that commands share."""

"""A contact sheet of what a config does: `steps` runs it stage by stage, and `sheet` draws that."""

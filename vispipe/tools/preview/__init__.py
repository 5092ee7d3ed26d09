"""Shows what a config does: `steps` runs it stage by stage, and `contact_sheet` draws that."""

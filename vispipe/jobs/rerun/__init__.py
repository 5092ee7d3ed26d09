"""What a run does about the output of an earlier one: resume, repair, retry or overwrite."""

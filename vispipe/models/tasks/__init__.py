"""What a model's outputs become: a file for each task, and a row of `table.TASKS`."""

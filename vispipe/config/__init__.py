"""Reading and writing configs, and their JSON Schema."""

"""The groups that time the `vispipe` command in processes of its own."""

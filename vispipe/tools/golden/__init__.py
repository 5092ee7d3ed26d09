"""Golden sets: a config's recorded output on some inputs, to check later runs against.

`index`, `packing` and `store` are the format. `subject` runs an input, `record` and `check` do so
for a whole set, and `report` draws what failed.
"""

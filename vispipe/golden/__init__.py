"""Golden sets: a config's recorded output on some inputs, to check later runs against.

`index` and `packing` are the format. `subject` runs an input, `store` records a whole set, a
`check` compares with it, and `report` draws what failed.
"""

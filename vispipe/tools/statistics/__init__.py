"""Statistics of a data set at one place in a config, and the stages that follow from them."""

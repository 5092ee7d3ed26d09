"""Statistics of a data set at one point in a config, and the stages that follow from them."""

"""Quality evaluation of a model on a dataset: the implementation of `omnimask eval`."""

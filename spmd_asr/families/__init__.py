"""A family joins a model to its rows, its loss and its decoder."""

"""Training recipes, which are not part of the package."""

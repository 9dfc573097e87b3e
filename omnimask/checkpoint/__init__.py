"""Resolving checkpoint files and loading their tensors."""

"""Speed benchmarks.

`runner` implements `omnimask bench`, which measures any model through the engine and the server. `targets` measures the
full-size model, with random weights, against the speed targets of a device; it imports no pydantic or web stack.
"""

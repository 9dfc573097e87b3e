"""`make soak`: nano's server under mixed load, disconnects, invalid files and a burst."""

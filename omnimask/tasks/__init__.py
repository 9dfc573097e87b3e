"""The task layer. Each task builds a canvas, submits it to the engine, and decodes the engine's output."""

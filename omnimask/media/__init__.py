"""Decoding and encoding audio and image files."""

SAMPLE_RATE = 16_000  # Hz; the input rate of every speech encoder and of the voice activity detector

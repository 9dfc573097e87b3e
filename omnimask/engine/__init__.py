"""Masked diffusion decoding with continuous batching. The engine handles token ids and is modality-agnostic."""

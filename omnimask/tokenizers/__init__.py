"""Tokenizers and codecs, which convert text, images and speech to tokens and back."""

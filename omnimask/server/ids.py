"""Generation of object ids."""

import secrets


def generate_id(prefix: str = "") -> str:
    """Return `prefix` followed by 128 random bits in hex. Image URLs rely on the result being unguessable."""
    return prefix + secrets.token_hex(16)

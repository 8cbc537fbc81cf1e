"""Seeds that depend on what a draw is for, never on the order in which draws happen."""

import hashlib


def derive_seed(*parts: int | str) -> int:
    """Return a 63-bit seed that is the same for the same parts in every process and on every platform."""
    digest = hashlib.blake2b("\x1f".join(map(str, parts)).encode(), digest_size=8).digest()
    return int.from_bytes(digest, "big") >> 1

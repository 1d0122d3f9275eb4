"""Makes short ids. It avoids hashlib and secrets: they load OpenSSL, which would add 4 MiB to the daemon."""

import os
from _blake2 import blake2s


def id_of(*parts: object) -> str:
    """Returns an id that is always the same for the same parts."""
    return blake2s("|".join(map(str, parts)).encode(), digest_size=6).hexdigest()


def random_id() -> str:
    return os.urandom(4).hex()

"""Short ids. hashlib and secrets are avoided: they load OpenSSL, which would be 4 MiB of the daemon."""

import os
from _blake2 import blake2s


def id_of(*parts: object) -> str:
    return blake2s("|".join(map(str, parts)).encode(), digest_size=6).hexdigest()


def random_id() -> str:
    return os.urandom(4).hex()

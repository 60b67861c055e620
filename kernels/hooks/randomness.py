"""Reseeding of random number generators, so that a cloned kernel does not repeat its original's numbers."""

import gc
import os
import random
import sys

_SEED_BYTES = 32
_library_generators: list[random.Random] = []


def record_library_generators() -> None:
    """Record the generators that exist before any user code has run.

    They belong to libraries: one of them names temporary files.
    """
    _library_generators[:] = (obj for obj in gc.get_objects() if issubclass(type(obj), random.Random))


def reseed() -> None:
    """Reseed the global generators of `random`, NumPy and PyTorch, and those that libraries made.

    Generators that the user's code made are its variables, and stay as they are.
    """
    random.seed()
    for generator in _library_generators:
        generator.seed()
    if numpy_random := sys.modules.get("numpy.random"):
        numpy_random.seed()
    if torch := sys.modules.get("torch"):
        torch.seed()


def reseed_openssl() -> None:
    """Reseed OpenSSL. No one wants its numbers repeated, so this is done for every clone, asked or not."""
    if ssl := sys.modules.get("ssl"):
        ssl.RAND_add(os.urandom(_SEED_BYTES), _SEED_BYTES)


def renew_multiprocessing_key() -> None:
    if process := sys.modules.get("multiprocessing.process"):
        process.current_process().authkey = os.urandom(_SEED_BYTES)

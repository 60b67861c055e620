"""Gives a copy of a kernel random numbers of its own."""

import gc
import os
import random
import sys

_SEED_BYTES = 32
_libraries_generators: list[random.Random] = []


def note_generators() -> None:
    """Those that exist before any user does belong to libraries: one names temporary files."""
    _libraries_generators[:] = (thing for thing in gc.get_objects() if issubclass(type(thing), random.Random))


def reseed() -> None:
    """Generators that the user's code made are its variables, and stay as they are."""
    random.seed()
    for generator in _libraries_generators:
        generator.seed()
    if numpy_random := sys.modules.get("numpy.random"):
        numpy_random.seed()
    if torch := sys.modules.get("torch"):
        torch.seed()


def reseed_openssl() -> None:
    """No one wants its numbers repeated, so a fork gets its own whether it asks or not."""
    if ssl := sys.modules.get("ssl"):
        ssl.RAND_add(os.urandom(_SEED_BYTES), _SEED_BYTES)


def renew_multiprocessing_key() -> None:
    if process := sys.modules.get("multiprocessing.process"):
        process.current_process().authkey = os.urandom(_SEED_BYTES)

"""Reads the zips of folders."""

import io
import zipfile

REPORT = "CELLBLOCK-REPORT.txt"


def contents(data):
    """Return each entry's bytes by its name, once every checksum has been found right."""
    with zipfile.ZipFile(io.BytesIO(data)) as archive:
        assert len({*archive.namelist()}) == len(archive.namelist())
        return {entry.filename: archive.read(entry) for entry in archive.infolist()}


def report(data):
    """Return the report's lines about entries."""
    return contents(data).get(REPORT, b"").decode().splitlines()[2:]

"""`cellblock audit`, which reads the data folder itself and so need not trust the server."""

import re
from collections.abc import Iterator
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from interpreter.cli.shared import Config, DataDir, print_message
from interpreter.errors import SetupError

if TYPE_CHECKING:
    from interpreter.store.rows import AuditRow

app = typer.Typer(help="Check and export the audit log.", no_args_is_help=True)


def _read_database(config: Path | None, data_dir: Path | None) -> "Iterator[AuditRow]":
    from interpreter import settings
    from interpreter.store import audit

    return audit.read_file(settings.load(config, data_dir=data_dir).data_dir / "cellblock.db")


def _read_export(path: Path) -> Iterator[str]:
    try:
        with path.open(encoding="utf-8-sig") as file:
            yield from filter(str.strip, file)
    except UnicodeDecodeError:
        raise SetupError(f"{path} is not UTF-8 text. Save it as UTF-8.") from None


@app.command()
def verify(
    file: Annotated[Path | None, typer.Argument(help="A whole export, in place of the data folder.")] = None,
    head: Annotated[
        str | None, typer.Option(help="The head that an earlier check printed, as SEQ:HASH.")
    ] = None,
    data_dir: DataDir = None,
    config: Config = None,
) -> None:
    """Check the hash chain, and print its head. Exits 1 if a record was edited, removed or moved."""
    from interpreter.store import audit_chain

    earlier_head = None
    if head is not None:
        if not (found := re.fullmatch(r"([0-9]{1,18}):([0-9a-f]{64})", head.strip().lower())):
            raise SetupError("--head is what an earlier check printed: a number, a colon and 64 hex digits.")
        earlier_head = audit_chain.Head(int(found[1]), found[2])
    try:
        latest = audit_chain.verify(
            _read_export(file) if file else _read_database(config, data_dir), earlier_head
        )
    except audit_chain.BrokenChain as error:
        print_message(f"The audit log is NOT intact. {error}")
        raise typer.Exit(1) from None
    print_message(
        f"All {latest.seq:,} records are intact. Keep this head elsewhere, and pass it as --head next time:"
    )
    print(latest)


@app.command()
def export(data_dir: DataDir = None, config: Config = None) -> None:
    """Print every record as a line of JSON."""
    for row in _read_database(config, data_dir):
        print(row.document)

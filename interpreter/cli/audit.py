"""`cellblock audit`, which reads the stores itself and so need not trust a server."""

import asyncio
import re
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from interpreter import settings
from interpreter.cli.shared import Config, DataDir, print_message
from interpreter.cluster import require_cluster_extra
from interpreter.errors import SetupError

if TYPE_CHECKING:
    from interpreter.store.audit_chain import Head

app = typer.Typer(help="Check and export the audit log.", no_args_is_help=True)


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
        latest, chains = (
            _verify_export(file, earlier_head)
            if file
            else _verify_stored(settings.load(config, data_dir=data_dir), earlier_head)
        )
    except audit_chain.BrokenChain as error:
        print_message(f"The audit log is NOT intact. {error}")
        raise typer.Exit(1) from None
    of_nodes = "" if None in chains else f" of {len(chains):,} nodes"
    advice = " Keep this head elsewhere, and pass it as --head next time:" if latest else ""
    print_message(f"All {sum(head.seq for head in chains.values()):,} records{of_nodes} are intact.{advice}")
    if latest:
        print(latest)


def _verify_export(file: Path, earlier: "Head | None") -> "tuple[Head | None, Mapping[Any, Head]]":
    from interpreter.store import audit_chain

    chains = audit_chain.verify_export(_read_export(file), earlier)
    return chains.get(None), chains


def _verify_stored(
    stored_by: settings.Settings, earlier: "Head | None"
) -> "tuple[Head | None, Mapping[Any, Head]]":
    """Return the log's head, and each chain's by its id. A single server's one chain has none."""
    from interpreter.store import audit, audit_chain

    if stored_by.is_in_cluster:
        require_cluster_extra()
        from interpreter.cluster.commands import verify_audit

        return asyncio.run(verify_audit(stored_by, earlier))
    head = audit_chain.verify(audit.read_file(stored_by.data_dir / "cellblock.db"), earlier)
    return head, {None: head}


@app.command()
def export(data_dir: DataDir = None, config: Config = None) -> None:
    """Print every record as a line of JSON."""
    from interpreter.store import audit

    if (stored_by := settings.load(config, data_dir=data_dir)).is_in_cluster:
        require_cluster_extra()
        from interpreter.cluster.commands import export_audit

        asyncio.run(export_audit(stored_by, print))
        return
    for row in audit.read_file(stored_by.data_dir / "cellblock.db"):
        print(row.document)

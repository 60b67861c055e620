"""`cellblock audit`. To verify or export, it reads the stores itself, and so need not trust a server."""

import asyncio
import re
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from interpreter import settings
from interpreter.cli.shared import Config, DataDir, Since, Token, Until, Url, connect, print_message
from interpreter.cluster import require_cluster_extra
from interpreter.errors import SetupError

if TYPE_CHECKING:
    from interpreter.store.audit_chain import Head
    from interpreter.store.rows import AuditRow

app = typer.Typer(help="List, check and export the audit log.", no_args_is_help=True)


def _read_export(path: Path) -> Iterator[str]:
    try:
        with path.open(encoding="utf-8-sig") as file:
            yield from filter(str.strip, file)
    except UnicodeDecodeError:
        raise SetupError(f"{path} is not UTF-8 text. Save it as UTF-8.") from None


def _read_stored(stored_by: settings.Settings) -> "Iterator[str | AuditRow]":
    from interpreter.store import audit_file
    from interpreter.store.audit_archive import Archive

    archive = Archive(stored_by.audit_archive_url, stored_by.data_dir)
    return audit_file.read(stored_by.data_dir / "cellblock.db", archive)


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
    from interpreter.store import audit_chain

    if stored_by.is_in_cluster:
        require_cluster_extra()
        from interpreter.cluster.commands import verify_audit

        return asyncio.run(verify_audit(stored_by, earlier))
    head = audit_chain.verify(_read_stored(stored_by), earlier)
    return head, {None: head}


@app.command()
def export(data_dir: DataDir = None, config: Config = None) -> None:
    """Print every record as a line of JSON."""
    from interpreter.store.audit_chain import BrokenChain

    if (stored_by := settings.load(config, data_dir=data_dir)).is_in_cluster:
        require_cluster_extra()
        from interpreter.cluster.commands import export_audit

        asyncio.run(export_audit(stored_by, print))
        return
    try:
        for record in _read_stored(stored_by):
            print(record if isinstance(record, str) else record.document)
    except BrokenChain as error:
        raise SetupError(f"The export is incomplete. {error}") from None


@app.command("list")
def list_records(
    since: Since = None,
    until: Until = None,
    types: Annotated[
        list[str] | None, typer.Option("--type", help="A type of record. May be repeated.")
    ] = None,
    project: Annotated[str | None, typer.Option("--project", "-p", help="The project's id or name.")] = None,
    session: Annotated[str | None, typer.Option(help="The session's id or name.")] = None,
    url: Url = None,
    token: Token = None,
) -> None:
    """Ask a server for the records that your token may see, and print each as a line of JSON."""
    with connect(url, token) as client:
        project_id = client.admin.project(project).id if project else None
        for record in client.admin.audit(
            since=since, until=until, type=types, project_id=project_id, session_id=session
        ):
            print(record.model_dump_json())

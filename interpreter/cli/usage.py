"""`cellblock usage`."""

import sys
from typing import TYPE_CHECKING, Annotated

import typer

from interpreter.cli.shared import Since, Token, Until, Url, connect, print_message, print_table
from interpreter.cli.tenants import ProjectOption
from interpreter.common.limits import MIB

if TYPE_CHECKING:
    from interpreter.client.options import UsageOptions


def usage(
    since: Since = None,
    until: Until = None,
    by: Annotated[str, typer.Option(help="project or user.")] = "project",
    interval: Annotated[str | None, typer.Option(help="hour or day, for a row for each.")] = None,
    project: ProjectOption = None,
    as_csv: Annotated[bool, typer.Option("--csv", help="Print CSV, for a spreadsheet.")] = False,
    url: Url = None,
    token: Token = None,
) -> None:
    """Show what projects or users have used."""
    wanted: UsageOptions = {
        "since": since,
        "until": until,
        "group_by": by,
        "interval": interval,
        "project_id": project,
    }
    with connect(url, token) as client:
        if as_csv:
            sys.stdout.buffer.write(client.admin.usage_csv(**wanted))
            return
        report = client.admin.usage(**wanted)
    by_user = by.strip().lower() == "user"
    headings = [*["From (UTC)"] * bool(interval), "Project", *["User"] * by_user]
    rows = (
        (
            *([item.start.isoformat()[:16]] if item.start else []),
            item.project_name or item.project_id,
            *[item.user or "-"] * by_user,
            f"{item.executions:,}",
            f"{item.cpu_seconds:,.1f}",
            f"{item.memory_mb_seconds / 1024 / 3600:,.2f}",
            f"{item.saved_bytes / MIB:,.1f}",
            f"{item.egress_bytes / MIB:,.1f}",
        )
        for item in report.items
    )
    print_table([*headings, "Executions", "CPU (s)", "Memory (GB h)", "Saved (MB)", "Egress (MB)"], rows)
    for note in report.notes:
        print_message(note)

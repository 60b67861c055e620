"""`cellblock batch`, which lists, cancels and deletes batches."""

from typing import Annotated

import typer

from interpreter.cli.shared import Token, Url, connect, print_table
from interpreter.cli.tenants import ProjectOption

app = typer.Typer(help="List, cancel and delete batches, and print their results.", no_args_is_help=True)
BatchArgument = Annotated[str, typer.Argument(help="The batch's id.")]


def _describe(counts: dict[str, int]) -> str:
    return ", ".join(f"{count} {status}" for status, count in sorted(counts.items()))


@app.command("list")
def list_batches(project: ProjectOption = None, url: Url = None, token: Token = None) -> None:
    """List a project's batches, oldest first."""
    with connect(url, token) as client:
        rows = (
            (b.id, b.state, f"{b.created_at.astimezone():%Y-%m-%d %H:%M}", _describe(b.counts), b.note or "")
            for b in client.batches(project=project)
        )
        print_table(("Id", "State", "Created", "Runs", "Note"), rows)


@app.command()
def results(
    batch: BatchArgument,
    wait: Annotated[bool, typer.Option(help="Wait until the batch has ended.")] = True,
    url: Url = None,
    token: Token = None,
) -> None:
    """Print each run's result as a line of JSON."""
    with connect(url, token) as client:
        for result in client.get_batch(batch).results(wait=wait):
            print(result.model_dump_json(ensure_ascii=True))


@app.command()
def cancel(batch: BatchArgument, url: Url = None, token: Token = None) -> None:
    """Stop a batch's runs, and print how they ended. Its results so far are kept."""
    with connect(url, token) as client:
        print(_describe(client.get_batch(batch).cancel().counts))


@app.command()
def delete(batch: BatchArgument, url: Url = None, token: Token = None) -> None:
    """Delete a batch with its results, cancelling it first."""
    with connect(url, token) as client:
        client.get_batch(batch).delete()

"""`cellblock doctor`, which checks a sandbox's protections on this host."""

import typer
from rich.text import Text

from interpreter import settings
from interpreter.cli.shared import AllowUncapped, Backend, Config, DataDir, print_table, progress_printer


def doctor(
    data_dir: DataDir = None,
    config: Config = None,
    backend: Backend = None,
    allow_uncapped: AllowUncapped = False,
) -> None:
    """Start a real sandbox and report each protection as seen from inside. Exits 1 if one fails."""
    from interpreter.server.doctor import examine

    server_settings = settings.load(
        config, data_dir=data_dir, backend=backend, allow_uncapped=allow_uncapped or None
    )
    findings = examine(server_settings, progress_printer())
    verdicts = {True: Text("ok", "green"), False: Text("FAILED", "bold red")}
    print_table(("Protection", "", "Seen"), ((name, verdicts[holds], seen) for name, holds, seen in findings))
    raise typer.Exit(0 if all(finding.holds for finding in findings) else 1)

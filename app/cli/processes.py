"""Commands that run a long-lived process: the server, a Celery worker and Celery beat."""

from typing import TYPE_CHECKING, Annotated

from typer import Option

from app.cli.context import open_context
from app.cli.output import print_line
from app.cli.parameters import HostOption, PortOption

if TYPE_CHECKING:
    from workers.celery_app import CeleryRunner


def run_server(
    host: HostOption = "127.0.0.1",
    port: PortOption = 8000,
    workers: Annotated[int, Option(min=1, help="The number of API processes.")] = 1,
) -> None:
    """Run the API and the dashboard; without a broker, also the jobs and the schedule."""
    from app import server
    from coterie.auth import KEYS_FILE, load_configured_keys

    context = open_context()
    load_configured_keys(context.settings)  # This generates the keys if none exist.

    def print_instructions(url: str) -> None:
        print_line(f"Coterie is at {url} (API reference: {url}/docs)")
        if not context.settings.has_keys:  # Print only the path, because output may be logged.
            keys_path = context.settings.home / KEYS_FILE
            print_line(f"Its keys are in {keys_path}; `coterie keys` shows them. Try:")
            print_line(
                f'  curl -H "Authorization: Bearer $(coterie keys read)" {url}/v1/communities'
            )

    server.run_server(context, host, port, workers, print_instructions)


def run_worker() -> None:
    """Run jobs as a Celery worker."""
    _create_celery_runner().run_worker()


def run_beat() -> None:
    """Send workers the periodic tick that runs the schedule."""
    _create_celery_runner().run_beat()


def _create_celery_runner() -> "CeleryRunner":
    from app.logs import configure_logging
    from workers.celery_app import CeleryRunner

    context = open_context()
    configure_logging(context.settings)
    return CeleryRunner(context)

"""The `jaxseg` command. Commands import JAX only once they run, so that help is instant."""

import atexit
import gc
import sys

import typer

from jaxseg._utils.environment import configure_command_line
from jaxseg._utils.signals import exiting_on_signals
from jaxseg.cli.convert import convert
from jaxseg.cli.evaluate import evaluate
from jaxseg.cli.export import export
from jaxseg.cli.info import info
from jaxseg.cli.plan import plan
from jaxseg.cli.predict import predict
from jaxseg.cli.train import train
from jaxseg.errors import JaxsegError, plain_notices

app = typer.Typer(
    help="Run and train PyTorch segmentation models on images too large for one GPU.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
)
app.command()(convert)
app.command()(predict)
app.command()(plan)
app.command()(train)
app.command()(evaluate)
app.command()(export)
app.command()(info)


def main() -> None:
    """Run the command line, and turn a user's mistake into a short message."""
    if "jax" not in sys.modules:
        configure_command_line()
        # Collecting JAX's many objects one last time would add half a second to every run.
        atexit.register(gc.freeze)
        # By default, a tenth of a short run goes on looking for cycles among them.
        gc.set_threshold(500_000)
    try:
        with exiting_on_signals(), plain_notices():
            app()
    except (JaxsegError, OSError) as error:
        print(f"Error: {error}", file=sys.stderr)
        sys.exit(1)

"""Run the command line: parse the global options, print warnings, and report each error in one line."""

import gc
import logging
import os
import signal
import sys
from typing import Annotated, NoReturn

import typer
from typer import Option

import earwitness as ew
from earwitness.cli import exchange, options, scoring, setup, spoofing, studies, training, verdicts
from earwitness.runtime.errors import EarwitnessError
from earwitness.runtime.progress import log
from earwitness.runtime.terminal import PrintableOutput, printable

app = options.command_group()
app.add_typer(verdicts.app)
app.add_typer(setup.app)
app.add_typer(training.app)
app.add_typer(scoring.app)
app.add_typer(spoofing.app)
app.add_typer(exchange.app)
app.add_typer(studies.app, name="study")


@app.callback(invoke_without_command=True)
def global_options(
    context: typer.Context,
    version: Annotated[bool, Option("--version", help="Show the version.")] = False,
    quiet: Annotated[bool, Option("--quiet", "-q", help="Leave out the time that each stage took.")] = False,
) -> None:
    """Speaker verification that knows when it has heard too little, and when a voice is faked."""
    log.setLevel(logging.WARNING if quiet else logging.INFO)
    if version or context.invoked_subcommand is None:
        print(f"earwitness {ew.__version__}" if version else context.get_help())
        raise typer.Exit


def main() -> NoReturn:
    """Run a command. An error prints one line and exits 2, unless `EARWITNESS_TRACEBACK=1` asks for a traceback."""
    log.addHandler(_StandardError())
    if sys.stdout and not isinstance(sys.stdout, PrintableOutput):
        sys.stdout = PrintableOutput(sys.stdout)
    for name in {"SIGTERM", "SIGHUP"} & set(dir(signal)):  # exit in order, so that temporary files are removed
        if signal.getsignal(getattr(signal, name)) == signal.SIG_DFL:
            signal.signal(getattr(signal, name), lambda number, _: sys.exit(128 + number))
    if hasattr(signal, "SIGPIPE"):  # Typer would otherwise exit 1, which here means a reject
        signal.signal(signal.SIGPIPE, lambda number, _: sys.exit(128 + number))
    gc.set_threshold(200_000)  # imports make many objects and no garbage
    try:
        sys.exit(app(prog_name="earwitness", standalone_mode=False))
    except Exception as error:
        if os.environ.get("EARWITNESS_TRACEBACK"):
            raise
        print("earwitness: error:", *printable(_explain(error)).splitlines(), file=sys.stderr)
        sys.exit(2)
    finally:
        gc.freeze()  # skip the collection at exit, for the same reason


def _explain(error: Exception) -> str:
    """Return the message to show for an error, with a remedy where there is one."""
    match error:
        case typer.TyperException():
            return f"{error.format_message()} (see --help)"
        case OSError() if error.filename:
            return f"{error.filename}: {error.strerror}"
        case EarwitnessError() | OSError():
            return str(error)
        case MemoryError():
            return f"out of memory; use smaller sizes, or fewer threads with EARWITNESS_THREADS ({error})"
    return f"unexpected {type(error).__name__}: {error} (EARWITNESS_TRACEBACK=1 shows where)"


class _StandardError(logging.Handler):
    """This handler looks up `sys.stderr` for every message, since a progress bar replaces it while it is shown."""

    def emit(self, record: logging.LogRecord) -> None:
        sys.stderr.write(f"{'note: ' if record.levelno >= logging.WARNING else ''}{record.getMessage()}\n")

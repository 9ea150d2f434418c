"""These commands set up the user's default model, and say which model is in use."""

import shlex
from pathlib import Path
from typing import Annotated

from typer import Argument, Option

import earwitness as ew
from earwitness.cli import options
from earwitness.cli.outputs import Force
from earwitness.runtime.errors import EarwitnessError

app = options.command_group()


@app.command()
def setup(
    encoder: Annotated[
        str | None,
        Option(metavar="FILE.onnx|campplus|resnet34", help="An encoder's file, or one to download; campplus if none."),
    ] = None,
    data: Annotated[
        list[str] | None,
        Option("--data", metavar="DATA", help="Audio with speakers to fit on, in place of a download. Repeatable."),
    ] = None,
    out: Annotated[
        Path | None, Option(metavar="MODEL", help="Write this model file, and leave the default model alone.")
    ] = None,
    undo: Annotated[bool, Option("--undo", help="Make the bundled model the default again.")] = False,
    allow_commands: options.AllowCommands = False,
    force: Force = False,
) -> None:
    """Fit a neural system and make it your default model. If interrupted, run it again to resume."""
    if undo:
        if encoder or data or out:
            raise EarwitnessError("--undo takes no --encoder, --data or --out")
        if ew.undo_setup():
            print("The bundled model is your default again. Stores keep the models that they were made with.")
        else:
            print("There was no setup to undo.")
        return
    from earwitness.data.destinations import check_destination
    from earwitness.data.file_kinds import MODEL

    if out:
        check_destination(out, [encoder, *(data or [])], kind=MODEL, force=force)
    sources = [options.corpus(source, allow_commands) for source in data or []]
    path = ew.setup(*sources, encoder="campplus" if encoder is None else encoder, out=out, force=force).model.origin
    if out:
        print(f"Wrote {path}, with its encoder's file beside it. Your default model has not changed.")
        print(f"To use it, give --model {shlex.quote(path)}, or name it in EARWITNESS_MODEL.")
    else:
        print(f"Your default model is now {path}")
        print("Stores keep their models until `earwitness migrate`. `earwitness setup --undo` goes back.")


@app.command()
def info(
    model: Annotated[
        Path | None, Argument(metavar="MODEL", help="A model file or `bundled`, if not your default model.")
    ] = None,
) -> None:
    """Describe a model and print its recipe. With no MODEL, say which is in use and why."""
    print(ew.load(model).describe(), end="")

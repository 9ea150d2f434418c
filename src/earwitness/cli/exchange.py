"""These commands check a corpus, and exchange files with other tools."""

import json
from pathlib import Path
from typing import Annotated, Literal

from typer import Argument, Exit, Option

import earwitness as ew
from earwitness.cli import options
from earwitness.cli.outputs import Force
from earwitness.data.destinations import check_archive_destination, check_destination
from earwitness.data.file_kinds import FEATURES, MODEL
from earwitness.data.kaldi import is_kaldi

app = options.command_group()

Encoding = Annotated[Literal["binary", "text", "compressed"], Option(help="How to encode a Kaldi archive.")]


@app.command()
def check(
    data: options.Data,
    other: Annotated[str | None, Argument(metavar="[OTHER]", help="A corpus to check for overlap.")] = None,
    as_json: options.Json = False,
    strict: Annotated[bool, Option("--strict", help="Exit 1 if any problem is found.")] = False,
    channel: options.Channel = None,
    allow_commands: options.AllowCommands = False,
) -> None:
    """Summarise a corpus, and list what is unreadable, silent, repeated, or shared with another."""
    survey = ew.check(
        options.corpus(data, allow_commands), other and options.corpus(other, allow_commands), channel=channel
    )
    print(json.dumps(survey.as_dict()) if as_json else survey)
    raise Exit(int(strict and not survey.is_clean))


@app.command()
def features(
    data: options.Data,
    out: Annotated[Path, Option(metavar="FILE|FOLDER", help="A Kaldi .ark or .scp, or a folder for HTK files.")],
    recipe: options.Recipe = "baseline",
    changes: options.Changes = None,
    encoding: Encoding = "binary",
    channel: options.Channel = None,
    allow_commands: options.AllowCommands = False,
    force: Force = False,
) -> None:
    """Write a recipe's features for other tools."""
    if is_kaldi(out):
        check_archive_destination(out, [data, recipe], kind=FEATURES, force=force)
    front_end = ew.load_recipe(recipe, options.settings(changes)).features
    ew.write_features(options.corpus(data, allow_commands), out, front_end, encoding, channel, force=force)


@app.command()
def convert(
    source: options.Embeddings,
    out: Annotated[Path, Option(metavar="FILE", help="The file to write. Its suffix chooses the format.")],
    encoding: Encoding = "binary",
    force: Force = False,
) -> None:
    """Write embeddings in another format."""
    from earwitness.data.embeddings import check_embeddings_destination

    check_embeddings_destination(out, [source], force)
    ew.read_embeddings(source).save(out, encoding, force=force)


@app.command("import-plda")
def import_plda(
    plda: Annotated[Path, Argument(metavar="PLDA", help="Kaldi's model, binary or text.")],
    out: options.NewModel,
    mean: Annotated[Path | None, Option(metavar="FILE", help="The mean.vec to subtract first.")] = None,
    transform: Annotated[Path | None, Option(metavar="FILE", help="The transform.mat to apply next.")] = None,
    normalise_length: Annotated[
        bool | None,
        Option("--normalise-length/--no-normalise-length", help="The default is on with --mean or --transform."),
    ] = None,
    force: Force = False,
) -> None:
    """Make a model that scores embeddings as Kaldi's ivector-plda-scoring does."""
    check_destination(out, [plda, mean, transform], kind=MODEL, force=force)
    ew.import_plda(plda, mean, transform, normalise_length).save(out, force=force)

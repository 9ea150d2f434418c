"""The commands that look a corpus over, and exchange files with other tools."""

import json
from pathlib import Path
from typing import Annotated, Literal

from typer import Argument, Exit, Option

import earwitness as ew
from earwitness.cli.options import AUDIO, AllowCommands, Changes, Channel, Json, Recipe, command_group, corpus, settings
from earwitness.data.destinations import check_destination
from earwitness.data.kaldi import archive_of

app = command_group()

Data = Annotated[str, Argument(metavar="DATA", help=f"{AUDIO}.")]
Encoding = Annotated[Literal["binary", "text", "compressed"], Option(help="Of a Kaldi archive.")]


@app.command()
def check(
    data: Data,
    other: Annotated[
        str | None, Argument(metavar="[OTHER]", help="A corpus that should share nothing with it.")
    ] = None,
    as_json: Json = False,
    strict: Annotated[bool, Option("--strict", help="Exit 1 if anything is listed.")] = False,
    channel: Channel = None,
    allow_commands: AllowCommands = False,
) -> None:
    """Summarise a corpus, and list what is unreadable, silent, repeated, or shared with another."""
    survey = ew.check(corpus(data, allow_commands), other and corpus(other, allow_commands), channel=channel)
    print(json.dumps(survey.as_dict()) if as_json else survey)
    raise Exit(int(strict and not survey.is_clean))


@app.command()
def features(
    data: Data,
    out: Annotated[Path, Option(metavar="FILE|FOLDER", help="A Kaldi .ark or .scp, or a folder for HTK files.")],
    recipe: Recipe = "baseline",
    changes: Changes = None,
    encoding: Encoding = "binary",
    channel: Channel = None,
    allow_commands: AllowCommands = False,
) -> None:
    """Write a recipe's features for other tools."""
    if not out.is_dir():
        for path in {out, archive_of(out)}:
            check_destination(path, [data, recipe])
    front_end = ew.load_recipe(recipe, settings(changes)).features
    ew.write_features(corpus(data, allow_commands), out, front_end, encoding, channel)


@app.command()
def convert(
    source: Annotated[Path, Argument(metavar="EMBEDDINGS", help="An .npz, .parquet, .ark or .scp file.")],
    out: Annotated[Path, Option(metavar="FILE", help="The same, in the format that this name says.")],
    encoding: Encoding = "binary",
) -> None:
    """Write embeddings in another format."""
    from earwitness.data.embeddings import check_embeddings_destination

    check_embeddings_destination(out, [source])
    ew.read_embeddings(source).save(out, encoding)


@app.command("import-plda")
def import_plda(
    plda: Annotated[Path, Argument(metavar="PLDA", help="Kaldi's model, binary or text.")],
    out: Annotated[Path, Option(metavar="MODEL", help="The model file to write.")],
    mean: Annotated[Path | None, Option(metavar="FILE", help="The mean.vec to subtract first.")] = None,
    transform: Annotated[Path | None, Option(metavar="FILE", help="The transform.mat to apply next.")] = None,
    normalise_length: Annotated[
        bool | None, Option("--normalise-length/--no-normalise-length", help="On if there is a mean or a transform.")
    ] = None,
) -> None:
    """Make a model that scores embeddings as Kaldi's ivector-plda-scoring does."""
    check_destination(out, [plda, mean, transform])
    ew.import_plda(plda, mean, transform, normalise_length).save(out)

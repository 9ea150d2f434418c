"""The commands that make a model, or make it fit other data."""

from pathlib import Path
from typing import Annotated, Any

from typer import Argument, Option

import earwitness as ew
from earwitness.cli.options import (
    AllowCommands,
    Cache,
    Changes,
    Channel,
    Cluster,
    Device,
    Enroll,
    Key,
    Method,
    Model,
    Recipe,
    Scored,
    SkipUnreadable,
    command_group,
    corpus,
    settings,
)
from earwitness.data.destinations import check_destination

app = command_group()

NewModel = Annotated[Path, Option(metavar="MODEL", help="The model file to write.")]


@app.command()
def train(
    data: Annotated[list[str], Argument(metavar="DATA...", help="Folders, manifests or embeddings, with speakers.")],
    out: NewModel,
    recipe: Recipe = "default",
    changes: Changes = None,
    cache: Cache = None,
    channel: Channel = None,
    cluster: Cluster = None,
    device: Device = None,
    allow_commands: AllowCommands = False,
) -> None:
    """Train and calibrate a model on recordings with known speakers. Run it again to resume after a kill."""
    from earwitness.runtime.cache import discard_checkpoints

    check_destination(out, [*data, recipe])
    resume = None if cache else out.with_name(f"{out.name}.resume")
    options: dict[str, Any] = {
        "cache": cache,
        "resume": resume,
        "channel": channel,
        "cluster": cluster,
        "device": device,
    }
    sources = [corpus(each, allow_commands) for each in data]
    ew.train(*sources, recipe=recipe, settings=settings(changes), **options).save(out)
    if resume:
        discard_checkpoints(resume)


@app.command()
def calibrate(
    data: Scored,
    trials: Key,
    out: NewModel,
    model: Model = None,
    enroll: Enroll = None,
    method: Method = None,
    changes: Changes = None,
    channel: Channel = None,
    skip_unreadable: SkipUnreadable = False,
    allow_commands: AllowCommands = False,
) -> None:
    """Refit a model's calibration on your own labelled trials."""
    check_destination(out, [data, trials, model, enroll])
    options: dict[str, Any] = {"method": method, "channel": channel, "skip_unreadable": skip_unreadable}
    source = corpus(data, allow_commands)
    ew.load(model).calibrate(source, trials, enroll, settings=settings(changes), **options).save(out)


@app.command()
def adapt(
    out: NewModel,
    data: Annotated[
        str | None, Argument(metavar="[DATA]", help="Audio or embeddings of many people. Labels are ignored.")
    ] = None,
    labelled: Annotated[
        str | None, Option("--labelled", "--labeled", metavar="DATA", help="A few known speakers, twice or more each.")
    ] = None,
    model: Model = None,
    weight: Annotated[
        float | None, Option(help="From 0 to 1: trust in those speakers, if not by their number.")
    ] = None,
    channel: Channel = None,
    skip_unreadable: SkipUnreadable = False,
    cluster: Cluster = None,
    device: Device = None,
    allow_commands: AllowCommands = False,
) -> None:
    """Adapt a model to your own domain, from unlabelled speech, a few labelled speakers, or both."""
    check_destination(out, [data, labelled, model])
    unlabelled, known = (None if each is None else corpus(each, allow_commands) for each in (data, labelled))
    options: dict[str, Any] = {
        "channel": channel,
        "skip_unreadable": skip_unreadable,
        "cluster": cluster,
        "device": device,
    }
    ew.load(model).adapt(unlabelled, labelled=known, weight=weight, **options).save(out)


@app.command()
def info(
    model: Annotated[Path | None, Argument(metavar="MODEL", help="A model file, if not the bundled one.")] = None,
) -> None:
    """Describe a model, and print its recipe."""
    print(ew.load(model).describe(), end="")


@app.command()
def demo(
    out: Annotated[Path, Option(metavar="FOLDER", help="Where to put everything.")] = Path("earwitness-demo"),
) -> None:
    """Train and evaluate on simulated voices, with no download."""
    print(ew.run_demo(out))

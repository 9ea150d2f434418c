"""These commands train, calibrate and adapt models, and run the demo."""

from pathlib import Path
from typing import Annotated

from typer import Argument, Option

import earwitness as ew
from earwitness.cli import options
from earwitness.cli.outputs import Force
from earwitness.data.destinations import check_destination
from earwitness.data.file_kinds import MODEL

app = options.command_group()

HeldOut = Annotated[
    list[str] | None,
    Option(metavar="DATA", help="A corpus to calibrate on, which no extractor learns from. Repeatable."),
]


@app.command()
def train(
    data: Annotated[list[str], Argument(metavar="DATA...", help="Folders, manifests or embeddings, with speakers.")],
    out: options.NewModel,
    recipe: options.Recipe = "default",
    changes: options.Changes = None,
    held_out: HeldOut = None,
    cache: options.Cache = None,
    channel: options.Channel = None,
    cluster: options.Cluster = None,
    device: options.Device = None,
    allow_commands: options.AllowCommands = False,
    force: Force = False,
) -> None:
    """Train and calibrate a model on recordings with known speakers. If interrupted, run it again to resume."""
    from earwitness.runtime.cache import discard_checkpoints

    check_destination(out, [*data, *(held_out or []), recipe], kind=MODEL, force=force)
    resume = None if cache else out.with_name(f"{out.name}.resume")
    sources, changed = [options.corpus(source, allow_commands) for source in data], options.settings(changes)
    system = ew.train(
        *sources,
        recipe=recipe,
        settings=changed,
        held_out=[options.corpus(source, allow_commands) for source in held_out or []],
        cache=cache,
        resume=resume,
        channel=channel,
        cluster=cluster,
        device=device,
    )
    system.save(out, force=force)
    if resume:
        discard_checkpoints(resume)


@app.command()
def calibrate(
    data: options.Scored,
    trials: options.Key,
    out: options.NewModel,
    model: options.Model = None,
    enroll: options.Enroll = None,
    method: options.Method = None,
    changes: options.Changes = None,
    channel: options.Channel = None,
    skip_unreadable: options.SkipUnreadable = False,
    allow_commands: options.AllowCommands = False,
    force: Force = False,
) -> None:
    """Refit a model's calibration on your own labelled trials."""
    check_destination(out, [data, trials, model, enroll], kind=MODEL, force=force)
    source, system, changed = options.corpus(data, allow_commands), ew.load(model), options.settings(changes)
    calibrated = system.calibrate(
        source, trials, enroll, method=method, settings=changed, channel=channel, skip_unreadable=skip_unreadable
    )
    calibrated.save(out, force=force)


@app.command()
def adapt(
    out: options.NewModel,
    data: Annotated[
        str | None, Argument(metavar="[DATA]", help="Audio or embeddings of many people. Labels are ignored.")
    ] = None,
    labelled: Annotated[
        str | None, Option("--labelled", "--labeled", metavar="DATA", help="Speakers with 2 or more recordings each.")
    ] = None,
    model: options.Model = None,
    weight: Annotated[
        float | None, Option(help="The weight of the labelled data, from 0 to 1. The default grows with its speakers.")
    ] = None,
    channel: options.Channel = None,
    skip_unreadable: options.SkipUnreadable = False,
    cluster: options.Cluster = None,
    device: options.Device = None,
    allow_commands: options.AllowCommands = False,
    force: Force = False,
) -> None:
    """Adapt a model to your own domain, from unlabelled speech, a few labelled speakers, or both."""
    check_destination(out, [data, labelled, model], kind=MODEL, force=force)
    unlabelled, known = (None if name is None else options.corpus(name, allow_commands) for name in (data, labelled))
    adapted = ew.load(model).adapt(
        unlabelled,
        labelled=known,
        weight=weight,
        channel=channel,
        skip_unreadable=skip_unreadable,
        cluster=cluster,
        device=device,
    )
    adapted.save(out, force=force)


@app.command()
def demo(
    out: Annotated[Path, Option(metavar="FOLDER", help="The folder to write the files in.")] = Path("earwitness-demo"),
) -> None:
    """Train and evaluate on simulated voices, with no download."""
    print(ew.run_demo(out))

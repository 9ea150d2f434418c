"""These commands compare recordings, and enrol, verify, identify, forget, migrate, export and import speakers."""

import json
from collections import Counter
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, NoReturn

from typer import Argument, Exit, Option

import earwitness as ew
from earwitness.cli import options
from earwitness.cli.outputs import Force
from earwitness.data.destinations import check_destination
from earwitness.data.file_kinds import EXPORT
from earwitness.evaluation.text import text_table

if TYPE_CHECKING:
    from earwitness.voiceprints.store import Speaker

app = options.command_group()

_AUDIO = (
    "An audio file, or - for standard input. FILE@2.5-8 selects those seconds, and FILE:2 that channel. "
    "FILE@mulaw-8000 reads a file that has no header. "
    "A file of embeddings also works, and FILE#ID selects one of its rows."
)
_STATUS = {"accept": 0, "reject": 1, "inconclusive": 3}

Name = Annotated[str, Argument(metavar="NAME", help="The speaker's name.")]
Questioned = Annotated[str, Argument(metavar="AUDIO", help=_AUDIO)]
Store = Annotated[Path | None, Option(metavar="FILE", help="The voiceprint store, if not the default one.")]
Threshold = Annotated[
    float | None, Option(metavar="LLR", help="The least ratio to accept, in place of --prior and the costs.")
]
Prior = Annotated[
    float | None, Option(help="The prior of a target, which with the costs sets the threshold. [default: 0.01]")
]
MissCost = Annotated[float | None, Option(help="The cost of a miss. [default: 1]")]
FalseAlarmCost = Annotated[float | None, Option(help="The cost of a false alarm. [default: 1]")]
Replace = Annotated[bool, Option("--replace", help="Start a voiceprint afresh, instead of adding to it.")]
Sure = Annotated[bool, Option("--force", help="Enrol speech that seems synthetic, or may be of someone else.")]
KeepAudio = Annotated[bool, Option("--keep-audio", help="Keep the recordings in the store, for migrate.")]


@app.command()
def compare(
    first: Annotated[str, Argument(metavar="A", help=f"The known recording. {_AUDIO}")],
    second: Annotated[str, Argument(metavar="B", help="The questioned recording.")],
    model: options.Model = None,
    as_json: options.Json = False,
    threshold: Threshold = None,
    prior: Prior = None,
    miss_cost: MissCost = None,
    false_alarm_cost: FalseAlarmCost = None,
    spoof_check: options.SpoofCheck = True,
    spoof_share: options.SpoofShare = None,
    channel: options.Channel = None,
) -> None:
    """Say whether two recordings are of the same person. Exits 0 on accept, 1 on reject and 3 on inconclusive."""
    costs, audio = (
        _costs(prior, miss_cost, false_alarm_cost),
        [options.audio(text, channel) for text in (first, second)],
    )
    verdict = ew.load(model).compare(
        *audio, costs=costs, threshold=threshold, spoof_check=spoof_check, spoof_share=spoof_share
    )
    _print_and_exit(verdict, as_json)


@app.command()
def enroll(
    name: Name,
    audio: Annotated[list[str], Argument(metavar="AUDIO...", help=_AUDIO)],
    store: Store = None,
    model: options.Model = None,
    as_json: options.Json = False,
    replace: Replace = False,
    force: Sure = False,
    keep_audio: KeepAudio = False,
    channel: options.Channel = None,
) -> None:
    """Make a speaker's voiceprint, or add to it."""
    sources = [options.audio(text, channel) for text in audio]
    voiceprints = ew.Voiceprints(store, ew.load(model))
    speaker = voiceprints.enroll(name, *sources, replace=replace, force=force, keep_audio=keep_audio)
    recordings = f"{speaker.recordings:,} recording{'s' * (speaker.recordings > 1)}"
    summary = f"enrolled {speaker.name}: {recordings}, {speaker.speech_seconds:.1f} s of speech"
    print(json.dumps(speaker._asdict()) if as_json else summary)


@app.command("enroll-all")
def enroll_all(
    data: options.Scored,
    store: Store = None,
    model: options.Model = None,
    as_json: options.Json = False,
    replace: Replace = False,
    force: Sure = False,
    keep_audio: KeepAudio = False,
    skip_refused: Annotated[
        bool, Option("--skip-refused", help="If some speakers are refused, enrol the rest.")
    ] = False,
    channel: options.Channel = None,
    allow_commands: options.AllowCommands = False,
) -> None:
    """Enrol every speaker of a corpus or a file of embeddings, as enroll would."""
    speakers = ew.Voiceprints(store, ew.load(model)).enroll_all(
        options.corpus(data, allow_commands),
        replace=replace,
        force=force,
        keep_audio=keep_audio,
        skip_refused=skip_refused,
        channel=channel,
    )
    _print_speakers("enrolled", speakers, as_json)


@app.command()
def verify(
    name: Name,
    audio: Questioned,
    store: Store = None,
    model: options.Model = None,
    as_json: options.Json = False,
    threshold: Threshold = None,
    prior: Prior = None,
    miss_cost: MissCost = None,
    false_alarm_cost: FalseAlarmCost = None,
    spoof_check: options.SpoofCheck = True,
    spoof_share: options.SpoofShare = None,
    channel: options.Channel = None,
) -> None:
    """Say whether a recording is of an enrolled speaker. Exits as compare does."""
    costs, voiceprints = _costs(prior, miss_cost, false_alarm_cost), ew.Voiceprints(store, ew.load(model))
    verdict = voiceprints.verify(
        name,
        options.audio(audio, channel),
        costs=costs,
        threshold=threshold,
        spoof_check=spoof_check,
        spoof_share=spoof_share,
    )
    _print_and_exit(verdict, as_json)


@app.command()
def identify(
    audio: Questioned,
    store: Store = None,
    model: options.Model = None,
    as_json: options.Json = False,
    threshold: Threshold = None,
    prior: Prior = None,
    miss_cost: MissCost = None,
    false_alarm_cost: FalseAlarmCost = None,
    spoof_check: options.SpoofCheck = True,
    spoof_share: options.SpoofShare = None,
    channel: options.Channel = None,
) -> None:
    """Say which enrolled speaker a recording is of, or that it is nobody. Exits as compare does."""
    costs, voiceprints = _costs(prior, miss_cost, false_alarm_cost), ew.Voiceprints(store, ew.load(model))
    verdict = voiceprints.identify(
        options.audio(audio, channel),
        costs=costs,
        threshold=threshold,
        spoof_check=spoof_check,
        spoof_share=spoof_share,
    )
    _print_and_exit(verdict, as_json)


@app.command()
def forget(
    name: Name,
    store: Store = None,
    model: Annotated[Path | None, Option("--model", metavar="MODEL", help="Ignored; no model is needed.")] = None,
    as_json: options.Json = False,
) -> None:
    """Erase a speaker's voiceprint, and any audio that was kept."""
    ew.Voiceprints(store).forget(name)
    print(json.dumps({"forgotten": name}) if as_json else f"forgot {name}")


@app.command("list")
def list_speakers(store: Store = None, as_json: options.Json = False) -> None:
    """List the enrolled speakers, with how many of their recordings are kept as audio."""
    voiceprints = ew.Voiceprints(store)
    speakers, kept = voiceprints.speakers(), Counter(voiceprints.kept_audio())
    if as_json:
        print(json.dumps([speaker._asdict() | {"kept_audio": kept[speaker.name]} for speaker in speakers]))
    else:
        header = ["Name", "Recordings", "Speech", "Changed", "Audio kept"]
        rows = [
            [name, f"{count:,}", f"{seconds:.1f} s", changed, f"{kept[name]:,}" if kept[name] else "none"]
            for name, count, seconds, changed in speakers
        ]
        print(text_table([header, *rows]) if rows else "nobody is enrolled")


@app.command()
def migrate(
    store: Store = None,
    model: Annotated[Path | None, Option("--model", metavar="MODEL", help="The new model, if not the default.")] = None,
    as_json: options.Json = False,
    drop_missing: Annotated[
        bool, Option("--drop-missing", help="Erase recordings with no kept audio, and speakers who have no others.")
    ] = False,
) -> None:
    """Enrol everyone again under another model, from the audio that enroll --keep-audio kept."""
    migration = ew.Voiceprints(store, ew.load(model)).migrate(drop_missing=drop_missing)
    print(json.dumps(migration.as_dict()) if as_json else migration)


@app.command()
def export(
    out: Annotated[Path, Option(metavar="FILE", help="The file to write, which only you can read.")],
    names: Annotated[list[str] | None, Argument(metavar="[NAME]...", help="The speakers, if not everyone.")] = None,
    store: Store = None,
    model: Annotated[Path | None, Option("--model", metavar="MODEL", help="The store's model; it is optional.")] = None,
    as_json: options.Json = False,
    keep_audio: Annotated[bool, Option("--keep-audio", help="Include the audio that the store keeps.")] = False,
    force: Force = False,
) -> None:
    """Write voiceprints to one file, as a backup or for another store."""
    check_destination(out, [model], kind=EXPORT, force=force)
    voiceprints = ew.Voiceprints(store, ew.load(model) if model else None)
    speakers = voiceprints.export(out, *names or [], keep_audio=keep_audio, force=force)
    _print_speakers("exported", speakers, as_json)


@app.command("import")
def import_(
    file: Annotated[Path, Argument(metavar="FILE", help="A file that export wrote.")],
    store: Store = None,
    model: options.Model = None,
    as_json: options.Json = False,
    replace: Annotated[bool, Option("--replace", help="Replace voiceprints that have the same names.")] = False,
) -> None:
    """Add exported voiceprints to a store, all of them or none."""
    _print_speakers("imported", ew.Voiceprints(store, ew.load(model)).import_(file, replace=replace), as_json)


def _print_speakers(verb: str, speakers: list[Speaker], as_json: bool) -> None:
    """Print how many speakers were enrolled, exported or imported or, as JSON, their lines of the listing."""
    summary = f"{verb} {len(speakers):,} voiceprint{'s' * (len(speakers) > 1)}"
    print(json.dumps([speaker._asdict() for speaker in speakers]) if as_json else summary)


def _costs(prior: float | None, miss: float | None, false_alarm: float | None) -> ew.Costs | None:
    """Return the costs that the options give, or None if none of them was given."""
    values = {"prior": prior, "miss": miss, "false_alarm": false_alarm}
    given = {name: value for name, value in values.items() if value is not None}
    return ew.Costs(**given) if given else None


def _print_and_exit(verdict: ew.Verdict, as_json: bool) -> NoReturn:
    """Print a verdict, and exit with the status for its decision."""
    print(json.dumps(verdict.as_dict()) if as_json else verdict)
    raise Exit(_STATUS[verdict.decision])

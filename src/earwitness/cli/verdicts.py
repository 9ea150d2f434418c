"""These commands compare recordings, and enrol, verify, identify and forget speakers."""

import json
import re
import sys
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, NoReturn

from typer import Argument, Exit, Option

import earwitness as ew
from earwitness.cli import options
from earwitness.evaluation.text import text_table

if TYPE_CHECKING:
    from earwitness.audio.source import Audio

app = options.command_group()

_AUDIO = (
    "An audio file, or - for standard input. FILE@2.5-8 selects those seconds, and FILE:2 that channel. "
    "A file of embeddings also works, and FILE#ID selects one of its rows."
)
_PART = r"(?s)(.+?)(?:@(\d*\.?\d*)-(\d*\.?\d*))?(?::(\d+))?"
_STATUS = {"accept": 0, "reject": 1, "inconclusive": 3}

Name = Annotated[str, Argument(metavar="NAME", help="The speaker's name.")]
Questioned = Annotated[str, Argument(metavar="AUDIO", help=_AUDIO)]
Store = Annotated[Path | None, Option(metavar="FILE", help="The voiceprint store, if not the default one.")]


@app.command()
def compare(
    first: Annotated[str, Argument(metavar="A", help=f"The known recording. {_AUDIO}")],
    second: Annotated[str, Argument(metavar="B", help="The questioned recording.")],
    model: options.Model = None,
    as_json: options.Json = False,
    prior: options.Prior = 0.01,
    miss_cost: options.MissCost = 1.0,
    false_alarm_cost: options.FalseAlarmCost = 1.0,
    spoof_check: options.SpoofCheck = True,
    channel: options.Channel = None,
) -> None:
    """Say whether two recordings are of the same person. Exits 0 on accept, 1 on reject and 3 on inconclusive."""
    costs, audio = ew.Costs(prior, miss_cost, false_alarm_cost), [_audio(text, channel) for text in (first, second)]
    _print_and_exit(ew.load(model).compare(*audio, costs=costs, spoof_check=spoof_check), as_json)


@app.command()
def enroll(
    name: Name,
    audio: Annotated[list[str], Argument(metavar="AUDIO...", help=_AUDIO)],
    store: Store = None,
    model: options.Model = None,
    as_json: options.Json = False,
    replace: Annotated[bool, Option("--replace", help="Start the voiceprint afresh, instead of adding to it.")] = False,
    force: Annotated[bool, Option("--force", help="Enrol speech that seems synthetic, or of several people.")] = False,
    channel: options.Channel = None,
) -> None:
    """Make a speaker's voiceprint, or add to it."""
    sources = [_audio(text, channel) for text in audio]
    speaker = ew.Voiceprints(store, ew.load(model)).enroll(name, *sources, replace=replace, force=force)
    recordings = f"{speaker.recordings:,} recording{'s' * (speaker.recordings > 1)}"
    summary = f"enrolled {speaker.name}: {recordings}, {speaker.speech_seconds:.1f} s of speech"
    print(json.dumps(speaker._asdict()) if as_json else summary)


@app.command("enroll-all")
def enroll_all(embeddings: options.Embeddings, store: Store = None, model: options.Model = None) -> None:
    """Make a voiceprint for every speaker in a file of embeddings, replacing any that has the same name."""
    ew.Voiceprints(store, ew.load(model)).enroll_embeddings(embeddings)


@app.command()
def verify(
    name: Name,
    audio: Questioned,
    store: Store = None,
    model: options.Model = None,
    as_json: options.Json = False,
    prior: options.Prior = 0.01,
    miss_cost: options.MissCost = 1.0,
    false_alarm_cost: options.FalseAlarmCost = 1.0,
    spoof_check: options.SpoofCheck = True,
    channel: options.Channel = None,
) -> None:
    """Say whether a recording is of an enrolled speaker. Exits as compare does."""
    costs, voiceprints = ew.Costs(prior, miss_cost, false_alarm_cost), ew.Voiceprints(store, ew.load(model))
    _print_and_exit(voiceprints.verify(name, _audio(audio, channel), costs=costs, spoof_check=spoof_check), as_json)


@app.command()
def identify(
    audio: Questioned,
    store: Store = None,
    model: options.Model = None,
    as_json: options.Json = False,
    prior: options.Prior = 0.01,
    miss_cost: options.MissCost = 1.0,
    false_alarm_cost: options.FalseAlarmCost = 1.0,
    spoof_check: options.SpoofCheck = True,
    channel: options.Channel = None,
) -> None:
    """Say which enrolled speaker a recording is of, or that it is nobody. Exits as compare does."""
    costs, voiceprints = ew.Costs(prior, miss_cost, false_alarm_cost), ew.Voiceprints(store, ew.load(model))
    _print_and_exit(voiceprints.identify(_audio(audio, channel), costs=costs, spoof_check=spoof_check), as_json)


@app.command()
def forget(
    name: Name,
    store: Store = None,
    model: Annotated[Path | None, Option("--model", metavar="MODEL", help="Ignored; no model is needed.")] = None,
    as_json: options.Json = False,
) -> None:
    """Erase a speaker's voiceprint."""
    ew.Voiceprints(store).forget(name)
    print(json.dumps({"forgotten": name}) if as_json else f"forgot {name}")


@app.command("list")
def list_speakers(store: Store = None, as_json: options.Json = False) -> None:
    """List the enrolled speakers."""
    speakers = ew.Voiceprints(store).speakers()
    if as_json:
        print(json.dumps([speaker._asdict() for speaker in speakers]))
    else:
        rows = [[name, f"{count:,}", f"{seconds:.1f} s", changed] for name, count, seconds, changed in speakers]
        print(text_table([["Name", "Recordings", "Speech", "Changed"], *rows]) if rows else "nobody is enrolled")


def _audio(text: str, channel: int | None) -> "Audio | ew.Embeddings":
    """Parse an AUDIO argument, `FILE[@START-END][:CHANNEL]`, or the name of stored embeddings.

    If a file exists under the whole text as its name, that file is read. `--channel` is ignored for mono audio.
    """
    from earwitness.inference.sources import stored_in

    if stored := stored_in(text):
        return stored
    name, start, end, number = text, None, None, None
    if (match := re.fullmatch(_PART, text)) and not Path(text).exists():
        name, start, end, number = match.groups()
    first, last = (float(time) if time and time != "." else None for time in (start, end))
    audio = ew.Audio.of(sys.stdin.buffer if name == "-" else name, first, last, int(number) if number else None)
    return ew.Audio.of(audio, channel=channel) if channel and not number and audio.layout[1] > 1 else audio


def _print_and_exit(verdict: "ew.Verdict", as_json: bool) -> NoReturn:
    """Print a verdict, and exit with the status for its decision."""
    print(json.dumps(verdict.as_dict()) if as_json else verdict)
    raise Exit(_STATUS[verdict.decision])

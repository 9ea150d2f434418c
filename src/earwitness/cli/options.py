"""Define and parse the arguments that several commands share."""

import sys
from pathlib import Path
from typing import Annotated, Any, Literal

from typer import Argument, Option, Typer

import earwitness as ew
from earwitness.runtime.errors import EarwitnessError, RecipeError

AUDIO = "An audio file, a folder, a manifest or a Kaldi data directory"

Model = Annotated[
    Path | None, Option("--model", metavar="MODEL", help="A model file or `bundled`, if not your default.")
]
NewModel = Annotated[Path, Option(metavar="MODEL", help="The model file to write.")]
Json = Annotated[bool, Option("--json", help="Print JSON.")]
SpoofCheck = Annotated[bool, Option("--spoof-check/--no-spoof-check", help="Check whether the speech is synthetic.")]
SpoofShare = Annotated[
    float | None,
    Option(
        metavar="SHARE", help="The share of spoofs among impostors, if not the model's. Raise it to expect attacks."
    ),
]
MissCost = Annotated[float, Option(help="The cost of a miss.")]
FalseAlarmCost = Annotated[float, Option(help="The cost of a false alarm.")]
Enroll = Annotated[Path | None, Option(metavar="LIST", help="Lines of `model id id ...`.")]
Key = Annotated[Path, Option("--trials", metavar="TRIALS", help="Lines of `model test target|nontarget`.")]
Recipe = Annotated[
    str, Option(metavar="NAME|FILE.toml", help="default, baseline, neural, a paper's system or your file.")
]
Changes = Annotated[list[str] | None, Option("--set", metavar="KEY=VALUE", help="Change one of the recipe's settings.")]
Cache = Annotated[Path | None, Option(metavar="FOLDER", help="Keep features and checkpoints here for later runs.")]
Channel = Annotated[int | None, Option(min=1, metavar="N", help="The channel to read by default, counting from 1.")]
Prior = Annotated[float, Option(help="The prior of a target, which with the costs sets the threshold.")]
Resamples = Annotated[int, Option(min=10, max=100_000, metavar="N", help="Bootstrap draws for the intervals.")]
Layout = Annotated[Literal["plain", "voxsrc", "asvspoof5"], Option(help="The layout of the score file.")]
Subset = Annotated[
    str | None,
    Option(metavar="NAME", help="The subset of an ASVspoof 2021 key: eval, progress, hidden or all. [default: eval]"),
]
AllowCommands = Annotated[bool, Option("--allow-commands", help="Let a list that you trust run programs.")]
SkipUnreadable = Annotated[
    bool, Option("--skip-unreadable", help="Report unreadable files and treat them as silent, instead of stopping.")
]
Data = Annotated[str, Argument(metavar="DATA", help=f"{AUDIO}.")]
Embeddings = Annotated[Path, Argument(metavar="EMBEDDINGS", help="An .npz, .parquet, .ark or .scp file.")]
Scored = Annotated[str, Argument(metavar="DATA", help=f"{AUDIO}, or embeddings.")]
# This is any string. The library checks the name, and reports a wrong one.
Method = Annotated[
    str | None,
    Option(
        metavar="NAME",
        help="The scoring method, if not the recipe's: cosine, fisher, plda, plda-average, plda-kaldi, rs, ud, "
        "ud-exact, ud-average, rs-ud, rs-mi, rs-sd or gmm-ubm.",
    ),
]
Cluster = Annotated[str | None, Option(metavar="ADDRESS|local", help="Work on this Dask scheduler's workers.")]
Device = Annotated[str | None, Option(metavar="cpu|cuda", help="The device to compute on, here or on workers.")]


def command_group(**options: Any) -> Typer:
    """Create a group of commands with plain-text help, which starts faster than Rich's."""
    return Typer(
        add_completion=False,
        pretty_exceptions_enable=False,
        rich_markup_mode=None,
        context_settings={"help_option_names": ["-h", "--help"]},
        **options,
    )


def audio(text: str, channel: int | None) -> ew.Audio | ew.Embeddings:
    """Parse an AUDIO argument, `FILE[@ENCODING-RATE][@START-END][:CHANNEL]`, or the name of stored embeddings.

    If a file exists under the whole text as its name, that file is read. `--channel` is ignored for mono audio.
    """
    from earwitness.audio.names import parse_name
    from earwitness.inference.sources import stored_in

    if stored := stored_in(text):
        return stored
    name = parse_name(text)
    audio = ew.Audio.named(sys.stdin.buffer.read(), name) if name.path == "-" else ew.Audio.of(text)
    return ew.Audio.of(audio, channel=channel) if channel and name.channel is None and audio.layout[1] > 1 else audio


def corpus(data: str, allow_commands: bool) -> Any:
    """Return a DATA argument unchanged or, if it may run programs, read the corpus here with that permission."""
    if not allow_commands:
        return data
    from earwitness.data.embeddings import is_embeddings_file

    return data if is_embeddings_file(data) else ew.read_corpus(data, allow_commands=True)


def settings(changes: list[str] | None) -> dict[str, str]:
    """Parse the `--set KEY=VALUE` options into a dictionary."""
    if unequal := [text for text in changes or [] if "=" not in text]:
        raise RecipeError(f"--set {unequal[0]}: expected KEY=VALUE, such as ubm.components=256")
    pairs = (text.split("=", 1) for text in changes or [])
    return {key.strip(): value.strip().strip("\"'") for key, value in pairs}


def numbers(text: str, option: str, count: int | None = None) -> list[float]:
    """Parse the comma-separated numbers of `option`, ignoring the words `full` and `clean`."""
    try:
        values = [float(word) for word in text.replace(",", " ").split() if word not in ("full", "clean")]
    except ValueError:
        values = None
    if values is None or count not in (None, len(values)):
        raise EarwitnessError(f"{option} {text}: expected {count or 'some'} numbers with commas between them")
    return values

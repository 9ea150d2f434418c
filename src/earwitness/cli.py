"""The command line: arguments and printing, and nothing else."""

import gc
import json
import logging
import os
import signal
import sys
from pathlib import Path
from typing import Annotated, Literal, NoReturn

import typer
from typer import Argument, Option

import earwitness as ew
from earwitness.errors import EarwitnessError, RecipeError
from earwitness.io.atomic import check_destination
from earwitness.progress import log

app = typer.Typer(
    add_completion=False,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
    context_settings={"help_option_names": ["-h", "--help"]},
)

_AUDIO = "An audio file, a speaker/**/file folder or a manifest"
Model = Annotated[Path, Option("--model", metavar="MODEL", help="A model file from `earwitness train`.")]
Channel = Annotated[
    int | None, Option(min=1, metavar="N", help="The channel, from 1, of recordings that name none.")
]
SkipUnreadable = Annotated[
    bool,
    Option(
        "--skip-unreadable",
        help="Name unreadable files and take them as having no speech, instead of stopping.",
    ),
]


@app.callback(invoke_without_command=True)
def options(
    context: typer.Context,
    version: Annotated[bool, Option("--version", help="Show the version.")] = False,
    quiet: Annotated[bool, Option("--quiet", "-q", help="Leave out the time that each stage took.")] = False,
) -> None:
    """Speaker verification: train a model, embed recordings, score trials and evaluate the scores."""
    log.setLevel(logging.WARNING if quiet else logging.INFO)
    if version or context.invoked_subcommand is None:
        print(f"earwitness {ew.__version__}" if version else context.get_help())
        raise typer.Exit


@app.command()
def demo(
    out: Annotated[Path, Option(metavar="FOLDER", help="Where to put everything.")] = Path("earwitness-demo"),
) -> None:
    """Train and evaluate on simulated voices, with no download."""
    print(ew.run_demo(out))


@app.command()
def train(
    data: Annotated[
        list[str], Argument(metavar="DATA...", help="Folders, manifests or .npz embeddings, with speakers.")
    ],
    out: Annotated[Path, Option(metavar="MODEL", help="The model file to write.")],
    recipe: Annotated[
        str, Option(metavar="NAME|FILE.toml", help="default, baseline, or your own file.")
    ] = "default",
    changes: Annotated[
        list[str] | None,
        Option("--set", metavar="KEY=VALUE", help="Change a setting, such as ubm.components=256."),
    ] = None,
    cache: Annotated[
        Path | None, Option(metavar="FOLDER", help="Keep features and statistics here for later runs.")
    ] = None,
    channel: Channel = None,
) -> None:
    """Train a model on recordings with known speakers."""
    check_destination(out, [*data, recipe])
    settings = dict(map(_setting, changes or []))
    ew.train(*data, recipe=recipe, settings=settings, cache=cache, channel=channel).save(out)


@app.command()
def embed(
    data: Annotated[str, Argument(metavar="DATA", help=f"{_AUDIO}.")],
    out: Annotated[Path, Option(metavar="FILE.npz", help="The embeddings to write.")],
    model: Model,
    covariances: Annotated[bool, Option("--covariances", help="Also store each posterior covariance.")] = False,
    channel: Channel = None,
    skip_unreadable: SkipUnreadable = False,
) -> None:
    """Turn recordings into i-vectors."""
    from earwitness.io.embeddings import check_embeddings_name

    check_embeddings_name(out)
    check_destination(out, [data, model])
    ew.load(model).embed(data, covariances=covariances, channel=channel, skip_unreadable=skip_unreadable).save(
        out
    )


@app.command()
def score(
    data: Annotated[str, Argument(metavar="DATA", help=f"{_AUDIO}, or .npz embeddings.")],
    trials: Annotated[Path, Option("--trials", metavar="TRIALS", help="Lines of `model test`.")],
    out: Annotated[Path, Option(metavar="SCORES", help="The lines of `model test score` to write.")],
    model: Model,
    enroll: Annotated[Path | None, Option(metavar="LIST", help="Lines of `model id id ...`.")] = None,
    method: Annotated[
        Literal["plda", "plda-average", "cosine", "gmm-ubm"] | None,
        Option(help="The recipe's, unless given."),
    ] = None,
    channel: Channel = None,
    skip_unreadable: SkipUnreadable = False,
) -> None:
    """Score trials. Higher means the same speaker."""
    check_destination(out, [data, trials, model, enroll])
    system = ew.load(model)
    system.score(data, trials, enroll, method=method, channel=channel, skip_unreadable=skip_unreadable).save(
        out
    )


@app.command()
def evaluate(
    scores: Annotated[Path, Argument(metavar="SCORES", help="Lines of `model test score`.")],
    key: Annotated[
        Path | None, Option(metavar="TRIALS", help="Lines of `model test target|nontarget`.")
    ] = None,
    as_json: Annotated[bool, Option("--json", help="Print JSON.")] = False,
    report: Annotated[Path | None, Option(metavar="FILE.html", help="Also write a page with plots.")] = None,
    eer: Annotated[Literal["hull", "nearest", "interpolated"], Option(help="The EER's convention.")] = "hull",
    prior: Annotated[float, Option(help="The prior of a target, for minDCF and actDCF.")] = 0.01,
    miss_cost: Annotated[float, Option(help="The cost of a miss.")] = 1.0,
    false_alarm_cost: Annotated[float, Option(help="The cost of a false alarm.")] = 1.0,
    column: Annotated[
        str | None, Option(metavar="NAME", help="Which of several score columns to take.")
    ] = None,
) -> None:
    """Measure EER, minDCF, actDCF, Cllr and minCllr."""
    if report:
        check_destination(report, [scores, key])
    evaluation = ew.evaluate(
        scores, key, costs=ew.Costs(prior, miss_cost, false_alarm_cost), eer=eer, column=column
    )
    if report:
        ew.write_report(report, {scores.name: evaluation})
    print(json.dumps(evaluation.as_dict()) if as_json else evaluation)


@app.command()
def info(model: Annotated[Path, Argument(metavar="MODEL", help="A model file.")]) -> None:
    """Describe a model, and print its recipe."""
    print(ew.load(model).describe(), end="")


def _setting(text: str) -> tuple[str, str]:
    key, equals, value = text.partition("=")
    if not equals:
        raise RecipeError(f"--set {text}: expected KEY=VALUE, such as ubm.components=256")
    return key.strip(), value.strip().strip("\"'")


def main() -> NoReturn:
    """Run a command. Any error is one line and exit status 2; EARWITNESS_TRACEBACK=1 shows where it arose."""
    log.addHandler(_StandardError())
    signal.signal(
        signal.SIGTERM, lambda number, _: sys.exit(128 + number)
    )  # so that temporary files are removed
    gc.set_threshold(200_000)  # imports make many objects and no garbage
    try:
        sys.exit(app(prog_name="earwitness", standalone_mode=False))
    except Exception as error:
        if os.environ.get("EARWITNESS_TRACEBACK"):
            raise
        print("earwitness: error:", *_explain(error).splitlines(), file=sys.stderr)
        sys.exit(2)
    finally:
        gc.freeze()  # nor is it worth searching them for garbage on the way out


def _explain(error: Exception) -> str:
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
    """Looks standard error up for each note, since a progress bar replaces it while it shows."""

    def emit(self, record: logging.LogRecord) -> None:
        sys.stderr.write(f"{'note: ' if record.levelno >= logging.WARNING else ''}{record.getMessage()}\n")

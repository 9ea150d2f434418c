"""The commands that run the papers' experiments."""

from collections.abc import Callable
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

from typer import Option

import earwitness as ew
from earwitness.cli.options import (
    AUDIO,
    Cache,
    Changes,
    Enroll,
    Key,
    Prior,
    Recipe,
    Resamples,
    command_group,
    settings,
)
from earwitness.errors import EarwitnessError
from earwitness.io.atomic import check_destination

if TYPE_CHECKING:
    from earwitness.studies.conditions import Conditions

app = command_group(help="Run an experiment from the papers on your own corpus.")

Test = Annotated[str, Option(metavar="DATA", help=f"{AUDIO}, with the enrolments and the tests.")]
Out = Annotated[
    Path, Option(metavar="FOLDER", help="Where to write the tables, the CSV, the report and the model.")
]
Train = Annotated[
    list[str] | None, Option(metavar="DATA", help="A corpus to train on. May be given several times.")
]
Trained = Annotated[Path | None, Option("--model", metavar="MODEL", help="A model to use in place of --train.")]


@app.command()
def duration(
    test: Test,
    trials: Key,
    out: Out,
    train: Train = None,
    model: Trained = None,
    enroll: Enroll = None,
    durations: Annotated[
        str, Option(metavar="SECONDS,...", help="Speech to truncate the tests to.")
    ] = "5,10,20,40",
    recipe: Recipe = "saeidi-alku",
    changes: Changes = None,
    cache: Cache = None,
    prior: Prior = 0.001,
    resamples: Resamples = 500,
) -> None:
    """Saeidi and Alku's Tables 2 and 3: every scorer on truncated tests."""
    from earwitness.studies.conditions import truncations

    seconds = _numbers(durations, "--durations")
    _run(
        lambda _: truncations(seconds),
        test,
        trials,
        out,
        train,
        model,
        enroll,
        recipe,
        changes,
        cache,
        prior,
        resamples,
    )


@app.command()
def noise(
    test: Test,
    trials: Key,
    out: Out,
    train: Train = None,
    model: Trained = None,
    enroll: Enroll = None,
    snrs: Annotated[str, Option(metavar="DECIBELS,...", help="Signal-to-noise ratios.")] = "0,5,10,20",
    noise: Annotated[
        Path | None, Option(metavar="AUDIO", help="A recording to add, in place of pink noise.")
    ] = None,
    recipe: Recipe = "saeidi-alku",
    changes: Changes = None,
    cache: Cache = None,
    prior: Prior = 0.001,
    resamples: Resamples = 500,
) -> None:
    """The same scorers on noisy tests, with the clean recording as the oracle."""
    from earwitness.studies.conditions import noise_levels

    ratios = _numbers(snrs, "--snrs")
    _run(
        lambda rate: noise_levels(ratios, noise, rate),
        test,
        trials,
        out,
        train,
        model,
        enroll,
        recipe,
        changes,
        cache,
        prior,
        resamples,
    )


def _run(
    conditions_at: Callable[[int], "Conditions"],
    test: str,
    trials: Path,
    out: Path,
    train: list[str] | None,
    model: Path | None,
    enroll: Path | None,
    recipe: str,
    changes: list[str] | None,
    cache: Path | None,
    prior: float,
    resamples: int,
) -> None:
    """Check all that can be checked before training, and keep the model in case the rest fails."""
    from earwitness.studies.uncertainty import run_study

    if bool(train) == bool(model) or (model and (changes or cache or recipe != "saeidi-alku")):
        raise EarwitnessError("give either --train, with any --recipe, --set or --cache, or else --model")
    system = ew.load(model) if model else None
    chosen = system.recipe if system else ew.load_recipe(recipe, settings(changes))
    conditions, costs = conditions_at(chosen.features.sample_rate), ew.Costs(prior)
    protocol = ew.Protocol.read(test, trials, enroll)
    out.mkdir(parents=True, exist_ok=True)
    for name in ("tables.txt", "results.csv", "report.html"):
        check_destination(out / name, [test, trials, enroll, *(train or [])])
    if system is None:
        system = ew.train(*train or [], recipe=chosen, cache=cache)
        system.save(out / "model.safetensors")
    study = run_study(system, protocol, conditions, costs, resamples)
    study.save(out)
    print(study)


def _numbers(text: str, option: str) -> list[float]:
    try:
        return [float(word) for word in text.replace(",", " ").split() if word not in ("full", "clean")]
    except ValueError:
        raise EarwitnessError(
            f"{option} {text}: expected numbers with commas between them, such as 2,5,10"
        ) from None

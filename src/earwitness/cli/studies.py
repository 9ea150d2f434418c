"""The commands that run the papers' experiments."""

from pathlib import Path
from typing import TYPE_CHECKING, Annotated

from typer import Option

import earwitness as ew
from earwitness.cli.options import (
    AUDIO,
    AllowCommands,
    Cache,
    Changes,
    Cluster,
    Device,
    Enroll,
    Key,
    Prior,
    Recipe,
    Resamples,
    command_group,
    corpus,
    numbers,
    settings,
)
from earwitness.data.destinations import check_destination
from earwitness.runtime.errors import EarwitnessError

if TYPE_CHECKING:
    from earwitness.studies.conditions import Conditions

app = command_group(help="Run an experiment from the papers on your own corpus.")

_PAPER = "saeidi-alku"

Test = Annotated[str, Option(metavar="DATA", help=f"{AUDIO}, or embeddings, with the enrolments and the tests.")]
Out = Annotated[Path, Option(metavar="FOLDER", help="Where to write the tables, the CSV, the report and the model.")]
Train = Annotated[list[str] | None, Option(metavar="DATA", help="A corpus to train on. May be given several times.")]
Trained = Annotated[Path | None, Option("--model", metavar="MODEL", help="A model to use in place of --train.")]


@app.command()
def duration(
    test: Test,
    trials: Key,
    out: Out,
    train: Train = None,
    model: Trained = None,
    enroll: Enroll = None,
    durations: Annotated[str, Option(metavar="SECONDS,...", help="Speech to truncate the tests to.")] = "5,10,20,40",
    recipe: Recipe = _PAPER,
    changes: Changes = None,
    cache: Cache = None,
    prior: Prior = 0.001,
    resamples: Resamples = 500,
    cluster: Cluster = None,
    device: Device = None,
    allow_commands: AllowCommands = False,
) -> None:
    """Saeidi and Alku's Tables 2 and 3: every scorer on truncated tests."""
    from earwitness.studies.conditions import truncations

    source = _Source(train or [], model, recipe, settings(changes), cache, allow_commands)
    _run(
        source,
        truncations(numbers(durations, "--durations")),
        test,
        trials,
        enroll,
        out,
        prior,
        resamples,
        cluster,
        device,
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
    noise: Annotated[Path | None, Option(metavar="AUDIO", help="A recording to add, in place of pink noise.")] = None,
    recipe: Recipe = _PAPER,
    changes: Changes = None,
    cache: Cache = None,
    prior: Prior = 0.001,
    resamples: Resamples = 500,
    cluster: Cluster = None,
    device: Device = None,
    allow_commands: AllowCommands = False,
) -> None:
    """The same scorers on noisy tests, with the clean recording as the oracle."""
    from earwitness.studies.conditions import noise_levels

    source = _Source(train or [], model, recipe, settings(changes), cache, allow_commands)
    conditions = noise_levels(numbers(snrs, "--snrs"), noise, source.recipe.features.sample_rate)
    _run(source, conditions, test, trials, enroll, out, prior, resamples, cluster, device)


@app.command()
def spoofing(
    train: Annotated[list[str], Option(metavar="DATA", help="A corpus with spoofs. May be given several times.")],
    test: Test,
    trials: Annotated[Path, Option("--trials", metavar="TRIALS", help="Lines of `model test key attack`.")],
    out: Annotated[Path, Option(metavar="FOLDER", help="Where to write the tables, the CSV files and the report.")],
    enroll: Enroll = None,
    changes: Changes = None,
    cache: Cache = None,
    cluster: Cluster = None,
    device: Device = None,
    allow_commands: AllowCommands = False,
) -> None:
    """Dhanush and others' Tables 2 and 3 and Figure 2: detectors and verifiers under attack."""
    from earwitness.studies.spoofing_results import FILES

    out.mkdir(parents=True, exist_ok=True)
    for name in FILES:
        check_destination(out / name, [test, trials, enroll, *train])
    tests, *sources = (corpus(each, allow_commands) for each in (test, *train))
    study = ew.study_spoofing(
        *sources,
        test=tests,
        trials=trials,
        enroll=enroll,
        settings=settings(changes),
        cache=cache,
        cluster=cluster,
        device=device,
    )
    study.save(out)
    print(study)


class _Source:
    """Where a study's system comes from: a model file, or data to train on once all else has been checked."""

    def __init__(
        self,
        data: list[str],
        model: Path | None,
        recipe: str,
        changes: dict[str, str],
        cache: Path | None,
        allow_commands: bool,
    ) -> None:
        if bool(data) == bool(model) or (model and (changes or cache or recipe != _PAPER)):
            raise EarwitnessError("give either --train, with any --recipe, --set or --cache, or else --model")
        self.data, self._cache, self._loaded = data, cache, ew.load(model) if model else None
        self.allow_commands = allow_commands
        self.recipe = self._loaded.recipe if self._loaded else ew.load_recipe(recipe, changes)

    def system(self, out: Path) -> "ew.System":
        """A model trained here is saved at once, in case the rest fails."""
        if self._loaded:
            return self._loaded
        system = ew.train(
            *(corpus(each, self.allow_commands) for each in self.data), recipe=self.recipe, cache=self._cache
        )
        system.save(out / "model.safetensors")
        return system


def _run(
    source: _Source,
    conditions: "Conditions",
    test: str,
    trials: Path,
    enroll: Path | None,
    out: Path,
    prior: float,
    resamples: int,
    cluster: str | None,
    device: str | None,
) -> None:
    from earwitness.runtime.workers import running_on
    from earwitness.studies.uncertainty import run_study

    costs, protocol = ew.Costs(prior), ew.Protocol.read(corpus(test, source.allow_commands), trials, enroll)
    out.mkdir(parents=True, exist_ok=True)
    for name in ("tables.txt", "results.csv", "report.html"):
        check_destination(out / name, [test, trials, enroll, *source.data])
    with running_on(cluster, device):
        study = run_study(source.system(out), protocol, conditions, costs, resamples)
    study.save(out)
    print(study)

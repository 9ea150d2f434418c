"""These commands run the papers' experiments."""

from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, NamedTuple

from typer import Option

import earwitness as ew
from earwitness.cli import options
from earwitness.cli.outputs import Force
from earwitness.data.destinations import prepare_folder
from earwitness.data.file_kinds import MODEL
from earwitness.runtime.errors import EarwitnessError

if TYPE_CHECKING:
    from earwitness.studies.conditions import Conditions

app = options.command_group(help="Run an experiment from the papers on your own corpus.")

_PAPER = "saeidi-alku"
_MODEL_FILE = "model.safetensors"

Test = Annotated[str, Option(metavar="DATA", help=f"{options.AUDIO}, or embeddings, to enrol and test.")]
Out = Annotated[Path, Option(metavar="FOLDER", help="Where to write the tables, the CSV, the report and the model.")]
Train = Annotated[list[str] | None, Option(metavar="DATA", help="A corpus to train on. May be given several times.")]
Trained = Annotated[Path | None, Option("--model", metavar="MODEL", help="A model to use in place of --train.")]


@app.command()
def duration(
    test: Test,
    trials: options.Key,
    out: Out,
    train: Train = None,
    model: Trained = None,
    enroll: options.Enroll = None,
    durations: Annotated[str, Option(metavar="SECONDS,...", help="Truncate tests to these durations.")] = "5,10,20,40",
    recipe: options.Recipe = _PAPER,
    changes: options.Changes = None,
    cache: options.Cache = None,
    prior: options.Prior = 0.001,
    resamples: options.Resamples = 500,
    cluster: options.Cluster = None,
    device: options.Device = None,
    allow_commands: options.AllowCommands = False,
    force: Force = False,
) -> None:
    """Evaluate every scorer on truncated tests, as in Saeidi and Alku's Tables 2 and 3."""
    from earwitness.studies.conditions import truncations

    source = _Source(train or [], model, recipe, options.settings(changes), cache, allow_commands)
    conditions = truncations(options.numbers(durations, "--durations"))
    _run(source, conditions, _Paths(test, trials, enroll, out, force), ew.Costs(prior), resamples, cluster, device)


@app.command()
def noise(
    test: Test,
    trials: options.Key,
    out: Out,
    train: Train = None,
    model: Trained = None,
    enroll: options.Enroll = None,
    snrs: Annotated[str, Option(metavar="DECIBELS,...", help="Signal-to-noise ratios.")] = "0,5,10,20",
    noise: Annotated[Path | None, Option(metavar="AUDIO", help="A recording to add, in place of pink noise.")] = None,
    recipe: options.Recipe = _PAPER,
    changes: options.Changes = None,
    cache: options.Cache = None,
    prior: options.Prior = 0.001,
    resamples: options.Resamples = 500,
    cluster: options.Cluster = None,
    device: options.Device = None,
    allow_commands: options.AllowCommands = False,
    force: Force = False,
) -> None:
    """Evaluate every scorer on noisy tests, with the clean recording as the oracle."""
    from earwitness.studies.conditions import noise_levels

    source = _Source(train or [], model, recipe, options.settings(changes), cache, allow_commands)
    conditions = noise_levels(options.numbers(snrs, "--snrs"), noise, source.recipe.features.sample_rate)
    _run(source, conditions, _Paths(test, trials, enroll, out, force), ew.Costs(prior), resamples, cluster, device)


@app.command()
def spoofing(
    train: Annotated[list[str], Option(metavar="DATA", help="A corpus with spoofs. May be given several times.")],
    test: Test,
    trials: Annotated[Path, Option("--trials", metavar="TRIALS", help="Lines of `model test key attack`.")],
    out: Annotated[Path, Option(metavar="FOLDER", help="Where to write the tables, the CSV files and the report.")],
    enroll: options.Enroll = None,
    changes: options.Changes = None,
    cache: options.Cache = None,
    cluster: options.Cluster = None,
    device: options.Device = None,
    allow_commands: options.AllowCommands = False,
    force: Force = False,
) -> None:
    """Evaluate detectors and verifiers under attack, as in Dhanush and others' Tables 2 and 3 and Figure 2."""
    from earwitness.studies.spoofing_results import FILES

    prepare_folder(out, FILES, [test, trials, enroll, *train], force)
    tests, *sources = (options.corpus(name, allow_commands) for name in (test, *train))
    study = ew.study_spoofing(
        *sources,
        test=tests,
        trials=trials,
        enroll=enroll,
        settings=options.settings(changes),
        cache=cache,
        cluster=cluster,
        device=device,
    )
    study.save(out, force=force)
    print(study)


class _Paths(NamedTuple):
    """These are the inputs and the output folder of a duration or noise study, and the `--force` option."""

    test: str
    trials: Path
    enroll: Path | None
    out: Path
    force: bool


@dataclass
class _Source:
    """This class supplies a study's system, either from a model file or by training on `data`.

    Training is put off until `system` is called, so that everything else can be checked first.
    """

    data: list[str]
    model: Path | None
    recipe_name: str
    changes: dict[str, str]
    cache: Path | None
    allow_commands: bool

    def __post_init__(self) -> None:
        has_training_options = self.changes or self.cache or self.recipe_name != _PAPER
        if bool(self.data) == bool(self.model) or (self.model and has_training_options):
            raise EarwitnessError("give either --train, with any --recipe, --set or --cache, or else --model")
        self._loaded = ew.load(self.model) if self.model else None
        self.recipe = self._loaded.recipe if self._loaded else ew.load_recipe(self.recipe_name, self.changes)

    def system(self, out: Path, force: bool) -> ew.System:
        """Return the system. A newly trained one is saved in `out` at once, in case the study then fails."""
        if self._loaded:
            return self._loaded
        corpora = [options.corpus(name, self.allow_commands) for name in self.data]
        system = ew.train(*corpora, recipe=self.recipe, cache=self.cache)
        system.save(out / _MODEL_FILE, force=force)
        return system


def _run(
    source: _Source,
    conditions: Conditions,
    paths: _Paths,
    costs: ew.Costs,
    resamples: int,
    cluster: str | None,
    device: str | None,
) -> None:
    """Check the protocol and the destinations, then run the study, save it and print it."""
    from earwitness.runtime.workers import running_on
    from earwitness.studies.results import FILES
    from earwitness.studies.uncertainty import run_study

    protocol = ew.Protocol.read(options.corpus(paths.test, source.allow_commands), paths.trials, paths.enroll)
    files = FILES | ({} if source.model else {_MODEL_FILE: MODEL})
    prepare_folder(paths.out, files, [paths.test, paths.trials, paths.enroll, source.model, *source.data], paths.force)
    with running_on(cluster, device):
        study = run_study(source.system(paths.out, paths.force), protocol, conditions, costs, resamples)
    study.save(paths.out, force=paths.force)
    print(study)

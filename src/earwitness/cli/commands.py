"""The commands that train, embed, score and evaluate."""

import json
from pathlib import Path
from typing import Annotated, Any, Literal

from typer import Argument, Option

import earwitness as ew
from earwitness.cli.options import (
    AUDIO,
    AllowCommands,
    Cache,
    Changes,
    Channel,
    Enroll,
    FalseAlarmCost,
    Json,
    Key,
    Layout,
    MissCost,
    Model,
    Prior,
    Recipe,
    Resamples,
    SkipUnreadable,
    SpoofCheck,
    command_group,
    corpus,
    numbers,
    settings,
)
from earwitness.io.atomic import check_destination

app = command_group()

Scored = Annotated[str, Argument(metavar="DATA", help=f"{AUDIO}, or embeddings.")]
NewModel = Annotated[Path, Option(metavar="MODEL", help="The model file to write.")]
Method = Annotated[
    str | None,
    Option(
        metavar="NAME",
        help="The recipe's, or one of cosine, plda, plda-average, plda-kaldi, rs, ud, ud-exact, ud-average, "
        "rs-ud, rs-mi, rs-sd and gmm-ubm.",
    ),
]


@app.command()
def demo(
    out: Annotated[Path, Option(metavar="FOLDER", help="Where to put everything.")] = Path("earwitness-demo"),
) -> None:
    """Train and evaluate on simulated voices, with no download."""
    print(ew.run_demo(out))


@app.command()
def train(
    data: Annotated[list[str], Argument(metavar="DATA...", help="Folders, manifests or embeddings, with speakers.")],
    out: NewModel,
    recipe: Recipe = "default",
    changes: Changes = None,
    cache: Cache = None,
    channel: Channel = None,
    allow_commands: AllowCommands = False,
) -> None:
    """Train and calibrate a model on recordings with known speakers."""
    check_destination(out, [*data, recipe])
    ew.train(
        *(corpus(each, allow_commands) for each in data),
        recipe=recipe,
        settings=settings(changes),
        cache=cache,
        channel=channel,
    ).save(out)


@app.command()
def embed(
    data: Annotated[str, Argument(metavar="DATA", help=f"{AUDIO}.")],
    out: Annotated[Path, Option(metavar="FILE", help="The .npz, .parquet, .ark or .scp to write.")],
    model: Model = None,
    covariances: Annotated[bool, Option("--covariances", help="Also store each posterior covariance.")] = False,
    channel: Channel = None,
    skip_unreadable: SkipUnreadable = False,
    allow_commands: AllowCommands = False,
) -> None:
    """Turn recordings into embeddings."""
    from earwitness.io.embeddings import check_embeddings_destination

    check_embeddings_destination(out, [data, model])
    ew.load(model).embed(
        corpus(data, allow_commands), covariances=covariances, channel=channel, skip_unreadable=skip_unreadable
    ).save(out)


@app.command()
def score(
    data: Scored,
    trials: Annotated[Path, Option("--trials", metavar="TRIALS", help="Lines of `model test`.")],
    out: Annotated[Path, Option(metavar="SCORES", help="The lines of `model test score` to write.")],
    model: Model = None,
    enroll: Enroll = None,
    method: Method = None,
    changes: Changes = None,
    raw: Annotated[bool, Option("--raw", help="Leave the scores uncalibrated.")] = False,
    spoof_check: SpoofCheck = True,
    layout: Layout = "plain",
    channel: Channel = None,
    skip_unreadable: SkipUnreadable = False,
    allow_commands: AllowCommands = False,
) -> None:
    """Score trials, as natural-log likelihood ratios."""
    check_destination(out, [data, trials, model, enroll])
    options: dict[str, Any] = {"method": method, "channel": channel, "skip_unreadable": skip_unreadable}
    options |= {"settings": settings(changes), "calibrated": not raw, "spoof_check": spoof_check}
    ew.load(model).score(corpus(data, allow_commands), trials, enroll, **options).save(out, layout)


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
    ew.load(model).calibrate(corpus(data, allow_commands), trials, enroll, settings=settings(changes), **options).save(
        out
    )


@app.command()
def evaluate(
    scores: Annotated[Path, Argument(metavar="SCORES", help="Lines of `model test score`, or `id score`.")],
    key: Annotated[
        Path | None, Option(metavar="TRIALS", help="Lines of `model test key [attack]`, or for a detector a manifest.")
    ] = None,
    as_json: Json = False,
    report: Annotated[Path | None, Option(metavar="FILE.html", help="Also write a page with plots.")] = None,
    against: Annotated[
        Path | None, Option(metavar="SCORES", help="Compare with other scores of the same trials.")
    ] = None,
    eer: Annotated[
        Literal["hull", "nearest", "interpolated"] | None, Option(help="One convention for every EER.")
    ] = None,
    prior: Prior = 0.01,
    miss_cost: MissCost = 1.0,
    false_alarm_cost: FalseAlarmCost = 1.0,
    column: Annotated[str | None, Option(metavar="NAME", help="Which of several score columns to take.")] = None,
    resamples: Resamples = 1000,
    spoof_priors: Annotated[
        str, Option(metavar="P,P,P", help="Of a target, a non-target and a spoof.")
    ] = "0.9405,0.0095,0.05",
    spoof_costs: Annotated[
        str, Option(metavar="C,C,C", help="Of a miss, a false alarm and a passed spoof.")
    ] = "1,10,10",
    verifier: Annotated[
        Path | None, Option(metavar="SCORES", help="The verifier that a detector guards, for t-DCF.")
    ] = None,
    verifier_key: Annotated[Path | None, Option(metavar="TRIALS", help="Its labels, if it has none.")] = None,
) -> None:
    """Measure EER, minDCF, actDCF and Cllr, and under attack SASV-EER, a-DCF and t-DCF."""
    if report:
        check_destination(report, [scores, key, against, verifier, verifier_key])
    options: dict[str, Any] = {"costs": ew.Costs(prior, miss_cost, false_alarm_cost), "eer": eer, "column": column}
    options["spoof_costs"] = ew.SpoofCosts(
        *numbers(spoof_priors, "--spoof-priors", 3), *numbers(spoof_costs, "--spoof-costs", 3)
    )
    result = (
        ew.compare_scores(scores, against, key, resamples=resamples, **options)
        if against
        else ew.evaluate(scores, key, verifier=verifier, verifier_key=verifier_key, **options)
    )
    if report:
        ew.write_report(report, {scores.name: result} if isinstance(result, ew.Evaluation) else result)
    print(json.dumps(result.as_dict()) if as_json else result)


@app.command()
def info(
    model: Annotated[Path | None, Argument(metavar="MODEL", help="A model file, if not the bundled one.")] = None,
) -> None:
    """Describe a model, and print its recipe."""
    print(ew.load(model).describe(), end="")

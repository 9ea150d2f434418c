"""The commands that embed, score and evaluate."""

import json
from pathlib import Path
from typing import Annotated, Any, Literal

from typer import Argument, Option

import earwitness as ew
from earwitness.cli.options import (
    AUDIO,
    AllowCommands,
    Changes,
    Channel,
    Cluster,
    Device,
    Enroll,
    FalseAlarmCost,
    Json,
    Layout,
    Method,
    MissCost,
    Model,
    Prior,
    Resamples,
    Scored,
    SkipUnreadable,
    SpoofCheck,
    command_group,
    corpus,
    numbers,
    settings,
)
from earwitness.data.destinations import check_destination

app = command_group()


@app.command()
def embed(
    data: Annotated[str, Argument(metavar="DATA", help=f"{AUDIO}.")],
    out: Annotated[Path, Option(metavar="FILE", help="The .npz, .parquet, .ark or .scp to write.")],
    model: Model = None,
    covariances: Annotated[bool, Option("--covariances", help="Also store each posterior covariance.")] = False,
    channel: Channel = None,
    skip_unreadable: SkipUnreadable = False,
    cluster: Cluster = None,
    device: Device = None,
    allow_commands: AllowCommands = False,
) -> None:
    """Turn recordings into embeddings."""
    from earwitness.data.embeddings import check_embeddings_destination

    check_embeddings_destination(out, [data, model])
    options: dict[str, Any] = {
        "channel": channel,
        "skip_unreadable": skip_unreadable,
        "cluster": cluster,
        "device": device,
    }
    ew.load(model).embed(corpus(data, allow_commands), covariances=covariances, **options).save(out)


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
    cluster: Cluster = None,
    device: Device = None,
    allow_commands: AllowCommands = False,
) -> None:
    """Score trials, as natural-log likelihood ratios."""
    check_destination(out, [data, trials, model, enroll])
    options: dict[str, Any] = {"method": method, "channel": channel, "skip_unreadable": skip_unreadable}
    options |= {"settings": settings(changes), "calibrated": not raw, "spoof_check": spoof_check}
    options |= {"cluster": cluster, "device": device}
    ew.load(model).score(corpus(data, allow_commands), trials, enroll, **options).save(out, layout)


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

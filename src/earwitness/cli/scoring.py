"""These commands embed recordings, score trials and evaluate scores."""

import json
from pathlib import Path
from typing import Annotated, Literal

from typer import Argument, Option

import earwitness as ew
from earwitness.cli import options
from earwitness.cli.outputs import Force
from earwitness.data.destinations import check_destination
from earwitness.data.file_kinds import REPORT, SCORES

app = options.command_group()


@app.command()
def embed(
    data: options.Data,
    out: Annotated[Path, Option(metavar="FILE", help="The .npz, .parquet, .ark or .scp to write.")],
    model: options.Model = None,
    covariances: Annotated[bool, Option("--covariances", help="Also store each posterior covariance.")] = False,
    channel: options.Channel = None,
    skip_unreadable: options.SkipUnreadable = False,
    cluster: options.Cluster = None,
    device: options.Device = None,
    allow_commands: options.AllowCommands = False,
    force: Force = False,
) -> None:
    """Turn recordings into embeddings."""
    from earwitness.data.embeddings import check_embeddings_destination

    check_embeddings_destination(out, [data, model], force)
    system, source = ew.load(model), options.corpus(data, allow_commands)
    embeddings = system.embed(
        source,
        covariances=covariances,
        channel=channel,
        skip_unreadable=skip_unreadable,
        cluster=cluster,
        device=device,
    )
    embeddings.save(out, force=force)


@app.command()
def score(
    data: options.Scored,
    trials: Annotated[Path, Option("--trials", metavar="TRIALS", help="Lines of `model test`.")],
    out: Annotated[Path, Option(metavar="SCORES", help="The file to write, with lines of `model test score`.")],
    model: options.Model = None,
    enroll: options.Enroll = None,
    method: options.Method = None,
    changes: options.Changes = None,
    raw: Annotated[bool, Option("--raw", help="Leave the scores uncalibrated.")] = False,
    spoof_check: options.SpoofCheck = True,
    spoof_share: options.SpoofShare = None,
    layout: options.Layout = "plain",
    channel: options.Channel = None,
    skip_unreadable: options.SkipUnreadable = False,
    cluster: options.Cluster = None,
    device: options.Device = None,
    allow_commands: options.AllowCommands = False,
    force: Force = False,
) -> None:
    """Score trials, as natural-log likelihood ratios."""
    check_destination(out, [data, trials, model, enroll], kind=SCORES, force=force)
    changed = options.settings(changes)
    scores = ew.load(model).score(
        options.corpus(data, allow_commands),
        trials,
        enroll,
        method=method,
        settings=changed,
        calibrated=not raw,
        spoof_check=spoof_check,
        spoof_share=spoof_share,
        channel=channel,
        skip_unreadable=skip_unreadable,
        cluster=cluster,
        device=device,
    )
    scores.save(out, layout, force=force)


@app.command()
def evaluate(
    scores: Annotated[Path, Argument(metavar="SCORES", help="Lines of `model test score`, or `id score`.")],
    key: Annotated[
        Path | None, Option(metavar="TRIALS", help="Lines of `model test key [attack]`, or for a detector a manifest.")
    ] = None,
    as_json: options.Json = False,
    report: Annotated[Path | None, Option(metavar="FILE.html", help="Also write a page with plots.")] = None,
    against: Annotated[
        Path | None, Option(metavar="SCORES", help="Compare with other scores of the same trials.")
    ] = None,
    eer: Annotated[
        Literal["hull", "nearest", "interpolated"] | None, Option(help="Use this convention for every EER.")
    ] = None,
    prior: options.Prior = 0.01,
    miss_cost: options.MissCost = 1.0,
    false_alarm_cost: options.FalseAlarmCost = 1.0,
    column: Annotated[str | None, Option(metavar="NAME", help="Which of several score columns to read.")] = None,
    resamples: options.Resamples = 1000,
    spoof_priors: Annotated[
        str, Option(metavar="P,P,P", help="The priors of a target, a non-target and a spoof.")
    ] = "0.9405,0.0095,0.05",
    spoof_costs: Annotated[
        str, Option(metavar="C,C,C", help="The costs of a miss, a false alarm and an accepted spoof.")
    ] = "1,10,10",
    verifier: Annotated[
        Path | None, Option(metavar="SCORES", help="A verifier's scores, to add the detector's t-DCF.")
    ] = None,
    verifier_key: Annotated[Path | None, Option(metavar="TRIALS", help="The labels for --verifier.")] = None,
    false_accept_rate: Annotated[
        float | None, Option(metavar="RATE", help="Also give the threshold for this rate, a fraction such as 0.01.")
    ] = None,
    threshold: Annotated[
        float | None, Option(metavar="SCORE", help="Also give the error rates at this threshold.")
    ] = None,
    subset: options.Subset = None,
    force: Force = False,
) -> None:
    """Measure EER, minDCF, actDCF and Cllr, and under attack SASV-EER, a-DCF and t-DCF."""
    if report:
        check_destination(report, [scores, key, against, verifier, verifier_key], kind=REPORT, force=force)
    costs = ew.Costs(prior, miss_cost, false_alarm_cost)
    priors = options.numbers(spoof_priors, "--spoof-priors", 3)
    attack_costs = ew.SpoofCosts(*priors, *options.numbers(spoof_costs, "--spoof-costs", 3))
    result: ew.Comparison | ew.Evaluation
    if against:
        result = ew.compare_scores(
            scores,
            against,
            key,
            costs=costs,
            eer=eer,
            column=column,
            spoof_costs=attack_costs,
            resamples=resamples,
            false_accept_rate=false_accept_rate,
            threshold=threshold,
            subset=subset,
        )
    else:
        result = ew.evaluate(
            scores,
            key,
            costs=costs,
            eer=eer,
            column=column,
            spoof_costs=attack_costs,
            verifier=verifier,
            verifier_key=verifier_key,
            false_accept_rate=false_accept_rate,
            threshold=threshold,
            subset=subset,
        )
    if report:
        ew.write_report(report, {scores.name: result} if isinstance(result, ew.Evaluation) else result, force=force)
    print(json.dumps(result.as_dict()) if as_json else result)

"""These commands detect spoofs, and fuse a detector's scores with a verifier's."""

from pathlib import Path
from typing import Annotated

from typer import Argument, Option

import earwitness as ew
from earwitness.cli import options
from earwitness.cli.outputs import Force
from earwitness.data.destinations import check_destination
from earwitness.data.file_kinds import SCORES
from earwitness.evaluation.text import text_table
from earwitness.runtime.errors import EarwitnessError

app = options.command_group()


@app.command()
def detect(
    data: options.Scored,
    out: Annotated[Path | None, Option(metavar="SCORES", help="Write lines of `id score`, instead of a table.")] = None,
    model: options.Model = None,
    channel: options.Channel = None,
    layout: options.Layout = "plain",
    skip_unreadable: options.SkipUnreadable = False,
    cluster: options.Cluster = None,
    device: options.Device = None,
    allow_commands: options.AllowCommands = False,
    force: Force = False,
) -> None:
    """Score recordings as bona fide or spoofed, in natural-log likelihood ratios. Higher means bona fide."""
    if out:
        check_destination(out, [data, model], kind=SCORES, force=force)
    source = options.corpus(data, allow_commands)
    scores = ew.load(model).detect(
        source, channel=channel, skip_unreadable=skip_unreadable, cluster=cluster, device=device
    )
    if out:
        scores.save(out, layout, force=force)
    else:
        rows = scores.table.select("test", "score").rows()
        readings = {1: "bona fide", 0: "no speech", -1: "likely synthetic"}
        print(text_table([[name, f"{llr:+.2f}", readings[(llr > 0) - (llr < 0)]] for name, llr in rows]))


@app.command()
def fuse(
    scores: Annotated[
        list[Path],
        Argument(
            metavar="VERIFIER [DETECTOR]",
            help="The scores to fuse: `model test score` and `id score`, or one file with the columns asv and cm.",
        ),
    ],
    train: Annotated[list[Path], Option(metavar="SCORES", help="Scores in the same form to train on, once per file.")],
    out: Annotated[Path, Option(metavar="SCORES", help="The file to write, with lines of `model test score`.")],
    key: Annotated[
        Path | None, Option(metavar="TRIALS", help="The training trials' labels, if they have none.")
    ] = None,
    spoof_share: Annotated[float, Option(help="The share of spoofs among the trials to reject.")] = 0.84,
    layout: options.Layout = "plain",
    force: Force = False,
) -> None:
    """Fuse a verifier's scores and a spoof detector's into one likelihood ratio, learnt from labelled trials."""
    if max(len(scores), len(train)) > 2:
        raise EarwitnessError("fusion takes a verifier's scores and a detector's, so at most two files of each kind")
    check_destination(out, [*scores, *train, key], kind=SCORES, force=force)
    fusion = ew.train_fusion(train[0], train[1] if len(train) > 1 else None, key, spoof_share=spoof_share)
    fusion(*scores).save(out, layout, force=force)
    print(fusion)

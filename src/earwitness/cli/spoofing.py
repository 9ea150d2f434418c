"""These commands detect spoofs, put a detector into a verifier, and fuse a detector's scores with a verifier's."""

import json
from pathlib import Path
from typing import Annotated

from typer import Argument, Option

import earwitness as ew
from earwitness.cli import options
from earwitness.cli.outputs import Force
from earwitness.data.destinations import check_destination
from earwitness.data.file_kinds import MODEL, SCORES
from earwitness.evaluation.text import text_table
from earwitness.runtime.errors import EarwitnessError
from earwitness.runtime.progress import log

app = options.command_group()


@app.command()
def detect(
    data: options.Scored,
    out: Annotated[Path | None, Option(metavar="SCORES", help="Write lines of `id score`, instead of a table.")] = None,
    timeline: Annotated[bool, Option("--timeline", help="Show where in one audio file the signs lie.")] = False,
    as_json: options.Json = False,
    model: options.Model = None,
    channel: options.Channel = None,
    layout: options.Layout = "plain",
    skip_unreadable: options.SkipUnreadable = False,
    cluster: options.Cluster = None,
    device: options.Device = None,
    allow_commands: options.AllowCommands = False,
    force: Force = False,
) -> None:
    """Check recordings for synthesis, in natural-log likelihood ratios. Below 0 speaks for a spoof."""
    if out and (timeline or as_json):
        raise EarwitnessError("--out writes a score file, so it does not go with --timeline or --json")
    if timeline:
        if Path(data).is_dir() or cluster or device:
            raise EarwitnessError("--timeline takes one audio file, and no folder, --cluster or --device")
        detection = ew.load(model).timeline(options.audio(data, channel))
        print(json.dumps(detection.as_dict()) if as_json else detection)
        return
    if out:
        check_destination(out, [data, model], kind=SCORES, force=force)
    source = {"-": options.audio(data, None)} if data == "-" else options.corpus(data, allow_commands)
    scores = ew.load(model).detect(
        source, channel=channel, skip_unreadable=skip_unreadable, cluster=cluster, device=device
    )
    if out:
        scores.save(out, layout, force=force)
        return
    rows = scores.table.select("test", "score", "conclusion").rows()
    if as_json:
        print(json.dumps([{"id": name, "llr": llr, "conclusion": words} for name, llr, words in rows]))
        return
    print(text_table([[name, f"{llr:+.2f}", words] for name, llr, words in rows]), flush=True)
    if len(rows) == 1:
        log.info("The number is a log-likelihood ratio: below 0 it speaks for synthesis, and near 0 it says little.")
        log.info("A good fake may leave no sign. --timeline shows where in the audio any signs lie.")


@app.command("attach-detector")
def attach_detector(
    detector: Annotated[Path, Argument(metavar="DETECTOR", help="A model file that has a detector, or `bundled`.")],
    out: options.NewModel,
    model: options.Model = None,
    force: Force = False,
) -> None:
    """Put a trained spoof detector into a verifier's model. Its stores and embeddings go on working."""
    check_destination(out, [detector, model], kind=MODEL, force=force)
    ew.load(model).with_detector(detector).save(out, force=force)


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

"""Kaldi's i-vector/PLDA system, driven stage by stage on all cores.

The settings are those of Kaldi's VoxCeleb v1 recipe, with 20 cepstra (60 dimensions) and a diagonal UBM,
which is Kaldi's faster route. Its programs must be on PATH; conda-forge's `kaldi` has them.
"""

import os
import subprocess
import time
from collections import defaultdict
from pathlib import Path

import earwitness as ew
from earwitness.runtime.threads import thread_count

JOBS = range(thread_count())


def for_all_jobs(pattern: str) -> str:
    return " ".join(pattern.replace("#", str(job)) for job in JOBS)


def projected(source: str) -> str:
    return (
        f"'ark:ivector-subtract-global-mean mean {source} ark:- | transform-vec lda ark:- ark:- |"
        " ivector-normalize-length ark:- ark:- |'"
    )


class Kaldi:
    """One model and its files in `folder`. `seconds` holds the time that each stage has taken."""

    def __init__(self, folder: Path) -> None:
        folder.mkdir(parents=True, exist_ok=True)
        self.folder = folder
        self.seconds: dict[str, float] = defaultdict(float)

    def run(self, stage: str, command: str) -> None:
        """Run a pipeline, once a core where it holds JOB. Only names from this file reach the shell."""
        commands = [command.replace("JOB", str(job)) for job in JOBS] if "JOB" in command else [command]
        environment = {**os.environ, "OPENBLAS_NUM_THREADS": "1", "OMP_NUM_THREADS": "1"}
        start = time.perf_counter()
        with (self.folder / "kaldi.log").open("a") as log:
            jobs = [
                subprocess.Popen(["bash", "-o", "pipefail", "-c", text], stderr=log, env=environment, cwd=self.folder)
                for text in commands
            ]
            statuses = [job.wait() for job in jobs]
        if any(statuses):
            raise SystemExit(f"Kaldi's {stage} failed; see {self.folder / 'kaldi.log'}")
        self.seconds[stage] += time.perf_counter() - start

    def lap(self) -> dict[str, float]:
        """Return the stages' times since the last lap."""
        seconds, self.seconds = dict(self.seconds), defaultdict(float)
        return seconds

    def features(self, manifest: Path) -> list[ew.Recording]:
        recordings = sorted(ew.read_corpus(manifest), key=lambda recording: recording.id)
        for job in JOBS:
            lines = (f"{row.id} {row.audio.source.resolve()}\n" for row in recordings[job :: len(JOBS)])
            (self.folder / f"{job}.scp").write_text("".join(lines))
        self.run(
            "features",
            """compute-mfcc-feats --high-freq=7600 --num-mel-bins=30 --num-ceps=20 --snip-edges=false \
              scp:JOB.scp ark:JOB.mfcc &&
            compute-vad --vad-energy-threshold=5.5 --vad-energy-mean-scale=0.5 ark:JOB.mfcc ark:JOB.vad &&
            add-deltas --delta-window=3 ark:JOB.mfcc ark:- |
            apply-cmvn-sliding --norm-vars=false --center=true --cmn-window=300 ark:- ark:- |
            select-voiced-frames ark:- ark,s,cs:JOB.vad ark:JOB.feats""",
        )
        return recordings

    def start_ubm(self, gaussians: int, frames: int = 500_000, iterations: int = 20) -> None:
        self.run(
            "ubm",
            f"""gmm-global-init-from-feats --num-threads={len(JOBS)} --num-frames={frames} \
              --num-iters={iterations} --min-gaussian-weight=0.0001 --num-gauss={gaussians} \
              --num-gauss-init={gaussians // 2} 'ark:cat {for_all_jobs("#.feats")} |' ubm""",
        )

    def start_extractor(self, rank: int) -> None:
        self.run(
            "subspace",
            "gmm-global-to-fgmm ubm full &&"
            f" ivector-extractor-init --ivector-dim={rank} --use-weights=false full extractor",
        )

    def align(self) -> None:
        self.run("alignment", "gmm-global-get-post --n=20 --min-post=0.025 ubm ark:JOB.feats ark:JOB.post")

    def extract(self) -> None:
        self.run("extraction", "ivector-extract extractor ark:JOB.feats ark,s,cs:JOB.post ark:JOB.ivec")
        self.run("extraction", f"cat {for_all_jobs('#.ivec')} > ivectors")

    def train(self, manifest: Path, gaussians: int = 512, rank: int = 200, iterations: int = 5) -> None:
        recordings = self.features(manifest)
        self.start_ubm(gaussians)
        fifth = "'ark:subsample-feats --n=5 ark:JOB.feats ark:- |'"
        self.run("ubm", f"gmm-gselect --n=30 ubm {fifth} ark:gselect.JOB")
        for _ in range(4):
            self.run("ubm", f"gmm-global-acc-stats --gselect=ark,s,cs:gselect.JOB ubm {fifth} acc.JOB")
            self.run(
                "ubm",
                f"gmm-global-sum-accs acc {for_all_jobs('acc.#')} &&"
                " gmm-global-est --remove-low-count-gaussians=false ubm acc ubm",
            )
        self.align()
        self.start_extractor(rank)
        for _ in range(iterations):
            self.run("subspace", "ivector-extractor-acc-stats extractor ark:JOB.feats ark,s,cs:JOB.post acc.JOB")
            self.run(
                "subspace",
                f"ivector-extractor-sum-accs {for_all_jobs('acc.#')} acc &&"
                f" ivector-extractor-est --num-threads={len(JOBS)} extractor acc extractor && rm acc acc.*",
            )
        self.extract()
        self.train_backend({row.id: row.speaker for row in recordings}, lda=150)

    def train_backend(self, speakers: dict[str, str], lda: int) -> None:
        by_speaker = defaultdict(list)
        for name, speaker in speakers.items():
            by_speaker[speaker].append(name)
        (self.folder / "utt2spk").write_text("".join(f"{name} {speakers[name]}\n" for name in speakers))
        (self.folder / "spk2utt").write_text("".join(f"{s} {' '.join(by_speaker[s])}\n" for s in sorted(by_speaker)))
        self.run(
            "backend",
            f"""ivector-mean ark:ivectors mean &&
            ivector-compute-lda --total-covariance-factor=0.0 --dim={lda} \
              'ark:ivector-subtract-global-mean ark:ivectors ark:- |' ark:utt2spk lda &&
            ivector-compute-plda ark:spk2utt {projected("ark:ivectors")} plda""",
        )

    def embed(self, manifest: Path) -> None:
        self.features(manifest)
        self.align()
        self.extract()

    def score(self, enroll: Path, trials: Path) -> Path:
        """Score the i-vectors that were made last, with the trials dealt out to one job a core."""
        for name, path in (("enroll", enroll), ("trials", trials)):
            (self.folder / name).unlink(missing_ok=True)
            (self.folder / name).symlink_to(path.resolve())
        self.run(
            "scoring",
            """ivector-normalize-length ark:ivectors ark:normalised &&
            ivector-mean ark:enroll ark:normalised ark:- ark,t:counts |
            ivector-normalize-length ark:- ark:models""",
        )
        self.run(
            "scoring",
            f"""ivector-plda-scoring --normalize-length=true --num-utts=ark:counts plda \
              {projected("ark:models")} {projected("ark:ivectors")} \
              "split -n l/$((JOB + 1))/{len(JOBS)} trials | cut -d' ' -f1,2 |" JOB.scores""",
        )
        self.run("scoring", f"cat {for_all_jobs('#.scores')} > scores")
        return self.folder / "scores"

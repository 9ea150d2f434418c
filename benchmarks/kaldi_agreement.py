"""How far an imported PLDA's scores are from those of Kaldi's own programs, which must be on PATH.

    python benchmarks/kaldi_agreement.py PLDA

Kaldi reads the random vectors, mean and transform that earwitness writes, in binary and as text.
"""

import subprocess
import sys
import tempfile
from contextlib import chdir
from pathlib import Path

import numpy as np

import earwitness as ew
from earwitness.data.kaldi.matrices import encoded

STEPS = (
    "ivector-subtract-global-mean mean.vec {} ark:- | transform-vec t.mat ark:- ark:- | "
    "ivector-normalize-length ark:- ark:- |"
)


def main(plda: Path) -> None:
    rng, size = np.random.default_rng(0), ew.import_plda(plda).model.extractors[0].size
    Path("spk2utt").write_text("A u0\nB u1 u2 u3\nC u4 u5\n")
    Path("trials").write_text("".join(f"{model} u{test}\n" for model in "ABC" for test in range(6, 200)))
    for encoding, steps in (("binary", False), ("text", True)):
        width = size + 50 * steps
        ew.Embeddings([f"u{at}" for at in range(200)], rng.standard_normal((200, width), "f4")).save("v.scp", encoding)
        Path("mean.vec").write_bytes(encoded(rng.normal(0, 0.2, width), encoding))
        Path("t.mat").write_bytes(encoded(rng.normal(0, 0.1, (size, width + 1)), encoding))
        sides = [f"ark:{STEPS.format(side)}" if steps else side for side in ("ark:means.ark", "scp:v.scp")]
        for command in (
            ["ivector-mean", "ark:spk2utt", "scp:v.scp", "ark:means.ark", "ark,t:counts"],
            ["ivector-plda-scoring", "--num-utts=ark:counts", plda, *sides, "trials", "theirs"],
        ):
            subprocess.run(command, check=True, capture_output=True)
        ours = ew.import_plda(plda, *["mean.vec", "t.mat"] * steps).score("v.scp", "trials", "spk2utt").values
        gap = np.abs(ours - ew.read_scores("theirs").values).max()
        print(f"{'Recipe' if steps else 'PLDA alone'}: scores up to {np.abs(ours).max():.0f} differ by {gap:.0e}")


if __name__ == "__main__":
    model = Path(sys.argv[1]).absolute()
    with tempfile.TemporaryDirectory() as folder, chdir(folder):
        main(model)

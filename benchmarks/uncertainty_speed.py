"""Time exact scoring with a full covariance for every test, at the size of Saeidi and Alku's trials.

    python benchmarks/uncertainty_speed.py

680 averaged enrolments meet 6,501 tests at 200 dimensions. Each test's covariance is an extractor's posterior,
made from its counts and carried through a projection and PLN. "Streamed" times that too, as `score` does it;
"ready" starts from propagated covariances held in memory. The naive scorer factorises the same-speaker
Gaussian anew for each trial, in float64, on a sample of the trials.
"""

import resource
import time
from collections.abc import Callable
from functools import partial

import numpy as np
from scipy.linalg import cho_factor, solve_triangular

from earwitness.backend.decoding import decode, decode_relative, impute
from earwitness.backend.enrolment import enrol_certain
from earwitness.backend.plda import Plda
from earwitness.backend.projection import length_normalise
from earwitness.backend.scoring import Pairs
from earwitness.backend.uncertainty import Streamed
from earwitness.extractors.subspace import Subspace
from earwitness.runtime.threads import even_slices, for_each, map_shards

MODELS, TESTS, SIZE, COMPONENTS, SAMPLED = 680, 6501, 200, 64, 2000


def log_density(gap: np.ndarray, covariance: np.ndarray) -> float:
    root = cho_factor(covariance, lower=True, check_finite=False)[0]
    white = solve_triangular(root, gap, lower=True, check_finite=False)
    return -white @ white / 2 - np.log(root.diagonal()).sum()


def main() -> None:
    rng = np.random.default_rng(0)
    root = rng.normal(0, 1 / SIZE, (SIZE, SIZE))
    plda = Plda(np.zeros(SIZE), rng.normal(0, 0.7 / SIZE, (SIZE, SIZE)), root @ root.T / 4 + np.eye(SIZE) / SIZE / 4)
    subspace = Subspace(rng.normal(0, 0.1, (COMPONENTS, 60, SIZE)).astype(np.float32)).prepared()
    counts = rng.gamma(0.3, 2, (TESTS, COMPONENTS))
    tests = Streamed(rng.standard_normal((TESTS, SIZE)), lambda rows: subspace.covariances(counts[rows]))
    tests = tests.through(np.linalg.qr(rng.standard_normal((SIZE, SIZE)))[0], np.zeros(SIZE)).length_normalised("pln")
    models = length_normalise(rng.standard_normal((MODELS, SIZE)))

    total = plda.between + plda.within
    gain = np.linalg.solve(total, plda.between)
    spread = total - plda.between @ gain

    def naive_imputation(w: np.ndarray, t: np.ndarray, s: np.ndarray) -> float:
        imputed = t + s @ np.linalg.solve(s + plda.within, w - t)
        return log_density(imputed - w, plda.within) - log_density(imputed, total)

    scorers = {
        "PLDA + UD": (
            partial(decode, plda, enrol_certain(plda, models)),
            lambda w, t, s: log_density(t - w @ gain, spread + s) - log_density(t, total + s),
        ),
        "RS + UD": (
            partial(decode_relative, plda, models),
            lambda w, t, s: log_density(t - w, plda.within + s) - log_density(t, total + s),
        ),
        "RS + MI": (partial(impute, plda, models), naive_imputation),
    }
    every = Pairs.every(MODELS, TESTS)
    sample = rng.choice(len(every.models), SAMPLED, replace=False)
    trials = list(zip(models[every.models[sample]], every.tests[sample], strict=True))
    covariances = tests.covariances(every.tests[sample][:200])

    def one_factorisation(rows: range) -> list[float]:
        return [log_density(trials[row][0], spread + covariances[row % 200]) for row in rows]

    start = time.perf_counter()
    list(map_shards(one_factorisation, [range(at, SAMPLED, 8) for at in range(8)]))
    naive_seconds = (time.perf_counter() - start) * len(every.models) / SAMPLED
    print(f"One factorisation for each trial would take {naive_seconds:.0f} s")

    def timed(scorer: Callable, tests: Streamed, pairs: Pairs) -> tuple[float, np.ndarray]:
        start = time.perf_counter()
        scores = scorer(tests, pairs)
        return time.perf_counter() - start, scores

    rows = {}
    for name, (fast, naive) in scorers.items():
        few, more = (timed(fast, tests, every.take(sample[:count]))[0] for count in (200, SAMPLED))
        seconds, scores = timed(fast, tests, every)
        expected = np.array([naive(w, tests.means[t], s) for (w, t), s in zip(trials, covariances, strict=False)])
        error = (np.abs(scores[sample[:200]] - expected) / np.maximum(np.abs(expected), 1)).max()
        rows[name] = f"{seconds:.1f} s | {naive_seconds / seconds:.0f} | {error:.0e} | {few:.2f} s | {more:.2f} s"
    print(f"Peak memory when streamed: {resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1.024e-6:.2f} GB\n")

    stored = np.empty((TESTS, SIZE, SIZE), np.float32)
    for_each(lambda part: np.copyto(stored[part], tests.covariances(np.arange(TESTS)[part])), even_slices(TESTS, 32))
    print("| Scorer | Ready | Streamed | Ratio | Largest relative error | 200 trials | 2,000 trials |")
    print("|---" * 7 + "|")
    for name, (fast, _) in scorers.items():
        print(f"| {name} | {timed(fast, Streamed(tests.means, stored.__getitem__), every)[0]:.1f} s | {rows[name]} |")


if __name__ == "__main__":
    main()

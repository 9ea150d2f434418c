"""Train a Gaussian mixture, such as the universal background model (UBM), by splitting and EM."""

import numpy as np

from earwitness.extractors.gmm import DiagonalGmm, FullGmm, Gmm
from earwitness.extractors.settings import UbmSettings as UbmSettings
from earwitness.runtime.arrays import Floats, Integers
from earwitness.runtime.checkpoint import NO_CHECKPOINT, Checkpoint
from earwitness.runtime.devices import CPU, current_device
from earwitness.runtime.errors import DataError
from earwitness.runtime.parts import NamedArrays, restore
from earwitness.runtime.progress import log, stage
from earwitness.runtime.threads import even_slices, sum_shards

LEAST_FRAMES_A_COMPONENT = 50
_ROUGH_FRAMES_A_COMPONENT = 150  # enough to place components that later steps will move anyway
_STEPS_A_SPLIT = 4
_VARIANCE_FLOOR = 1e-3  # of each feature's variance over all frames
_SHARD = 8192


def train_gmm(frames: Floats, settings: UbmSettings, seed: int = 0, checkpoint: Checkpoint = NO_CHECKPOINT) -> Gmm:
    """Grow a Gaussian mixture from one component by splitting, then refine it by EM.

    Each step uses a fresh random share of the frames. The share grows with the mixture, and then over the `iterations`
    of refinement, the last of which uses every frame.

    Args:
        frames: The training frames (T, D).
        settings: The number of components, the kind of covariance, the iterations and the pruning.
        seed: The seed for the choice of frames.
        checkpoint: Where to save the mixture after each step, and to resume from.

    Returns:
        The mixture. If the frames are too few, it has fewer components than were asked for, and a warning says so.

    Raises:
        DataError: If there are fewer than two frames, they are not a matrix, or they hold NaN or infinity.
    """
    if frames.ndim != 2 or len(frames) < 2 or not np.isfinite(frames.sum()):
        raise DataError("a GMM trains on two frames or more, of shape (T, D), with no NaN or infinity")
    full, rng = settings.covariance == "full", np.random.default_rng(seed)
    needed = max(LEAST_FRAMES_A_COMPONENT, 4 * frames.shape[1] * full)
    components = min(settings.components, max(1, len(frames) // needed))
    if components < settings.components:
        log.warning(f"the UBM has {components} Gaussians, not {settings.components}: the data support no more")

    rough = min(len(frames), max(_ROUGH_FRAMES_A_COMPONENT, needed) * components)
    sizes = [-(-components >> halvings) for halvings in reversed(range((components - 1).bit_length()))]
    plan = [(size, min(len(frames), max(_SHARD, rough * size // components))) for size in sizes]
    plan = [step for step in plan for _ in range(_STEPS_A_SPLIT)]
    refinement = np.geomspace(len(frames), rough, settings.iterations)[::-1].round().astype(int)

    first = frames[:: max(1, len(frames) // 50_000)].astype(np.float64)
    variances = np.maximum(first.var(axis=0), 1e-8)
    gmm: Gmm = DiagonalGmm(np.ones(1), first.mean(axis=0)[None], variances[None])
    if done := int((saved := checkpoint.load()).pop("steps", 0)):
        gmm = (FullGmm if saved["covariances"].ndim == 3 else DiagonalGmm)(**saved)
        log.info(f"Resuming the UBM after step {done} of {len(plan) + len(refinement)}")
    with stage("UBM", sum(size * count for size, count in plan) + components * refinement.sum()) as advance:
        for step, (size, count) in enumerate([*plan, *((components, count) for count in refinement)]):
            chosen = np.sort(rng.choice(len(frames), count, replace=False, shuffle=False))
            if step >= done:
                gmm = gmm.as_full() if full and step == len(plan) else gmm
                gmm = em_step(split(gmm, size), frames, chosen, _VARIANCE_FLOOR * variances, settings.pruning)
                checkpoint.save(steps=step + 1, **gmm.arrays())
            advance(size * count)
    return split(gmm, components)


def em_step[AnyGmm: Gmm](
    gmm: AnyGmm, frames: Floats, chosen: Integers, variance_floor: Floats, pruning: float
) -> AnyGmm:
    """Run one step of EM on `frames[chosen]`. Components left with three frames or fewer are dropped."""
    size = _SHARD if current_device() == CPU else gmm.device_frames()
    shards = [chosen[part] for part in even_slices(len(chosen), size, multiple=2)]
    accumulators = sum_shards(lambda rows: gmm.accumulate(frames.take(rows, axis=0), pruning), shards)
    return gmm.updated(accumulators, variance_floor, least_count=3)


def split[AnyGmm: Gmm](gmm: AnyGmm, components: int) -> AnyGmm:
    """Split the heaviest components along their widest feature until there are `components`."""
    while (missing := components - len(gmm.weights)) > 0:
        heaviest = np.argsort(-gmm.weights, kind="stable")[:missing]
        variances = gmm.covariances[heaviest]
        if gmm.full:
            variances = variances.diagonal(axis1=1, axis2=2)
        widest = np.arange(variances.shape[1]) == variances.argmax(axis=1, keepdims=True)
        shift = 0.5 * np.sqrt(variances) * widest
        weights, means = gmm.weights.copy(), gmm.means.copy()
        weights[heaviest] /= 2
        means[heaviest] -= shift
        gmm = type(gmm)(
            np.concatenate([weights, weights[heaviest]]),
            np.concatenate([means, gmm.means[heaviest] + shift]),
            np.concatenate([gmm.covariances, gmm.covariances[heaviest]]),
        )
    return gmm


def restore_gmm(arrays: NamedArrays, name: str) -> Gmm:
    """Rebuild a stored mixture. The shape of its covariances shows whether they are full or diagonal."""
    kind: type[Gmm] = FullGmm if arrays[f"{name}/covariances"].ndim == 3 else DiagonalGmm
    return restore(kind, arrays, name)

"""Train the neural countermeasure's network on a corpus."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from earwitness.audio.source import Audio
from earwitness.features.skipped import without_skipped
from earwitness.runtime.arrays import Flags
from earwitness.runtime.errors import needing_extra
from earwitness.runtime.parts import NamedArrays, fingerprint
from earwitness.runtime.progress import stage
from earwitness.spoofing.base import SpoofLabels
from earwitness.spoofing.network.clips import Clip, read_clip
from earwitness.spoofing.network.corpora import Corpora
from earwitness.spoofing.network.examples import Batches, twins_of

with needing_extra("train", "training the network detector"):
    import onnxscript  # noqa: F401  # which the export needs, after the long work

    from earwitness.spoofing.network.fitting import export_graph, fit_weights, in_order


@dataclass(frozen=True)
class _Clips:
    audio: Sequence[Audio]

    def __getitem__(self, row: int) -> Clip | str:
        return read_clip(self.audio[row])


def train_network(corpora: Corpora, start: NamedArrays | None) -> tuple[NamedArrays, bytes]:
    """Return the weights of a network trained on all the training recordings, and its graph."""
    (batches, digest), settings = stored_batches(corpora), corpora.recipe.network
    inputs = (
        digest,
        settings.model_dump(exclude={"start", "coded", "vocoders"}),
        batches.library,
        batches.kinds,
        batches.seed,
    )
    key = fingerprint("network", inputs, arrays=(start or {}).values())
    weights = fit_weights(batches, settings, start, corpora.training.cache.checkpoint(key))
    return weights, export_graph(weights, settings)


def stored_batches(corpora: Corpora) -> tuple[Batches, str]:
    """Decode the recordings into one file of the cache. Return the batches that read it, and a digest of them."""
    data, recipe, results = corpora.training, corpora.recipe, list[Flags | str]()
    digest = fingerprint([(r.id, r.speaker, r.session, r.attack) for r in data.recordings])
    name, clips = f"{digest}.clips", _Clips([recording.audio for recording in data.recordings])
    with stage("Network's clips", len(data.recordings)) as advance, data.cache.writing(name) as (file,):
        for clip in in_order(clips, range(len(data.recordings))):
            results.append(clip.speech if isinstance(clip, Clip) else clip)
            if isinstance(clip, Clip):
                file.write(clip.samples.data)
                digest = fingerprint(digest, arrays=[clip.samples])
            advance(1)
    usable = without_skipped(data.recordings, results, data.skipped)
    recordings, speech = [recording for recording, _ in usable], [flags for _, flags in usable]
    (labels := SpoofLabels.of(recordings)).check()
    return Batches(
        path=data.cache.folder / name,
        speech=np.concatenate(speech),
        starts=np.cumsum([0, *map(len, speech)]),
        bona_fide=np.flatnonzero(labels.is_bona_fide).tolist(),
        twins=twins_of(recordings),
        library=corpora.library,
        kinds=data.augmentation.kinds,
        degraded_share=recipe.network.degraded_share,
        pairs=recipe.network.pairs,
        seed=recipe.seed,
    ), digest

"""Train the neural countermeasure's network on a corpus."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from earwitness.audio.source import Audio
from earwitness.augmentation.library import SoundLibrary
from earwitness.data.recording import Recording
from earwitness.features.shards import note_unreadable
from earwitness.runtime.errors import needing_extra
from earwitness.runtime.parts import NamedArrays, fingerprint
from earwitness.runtime.progress import stage
from earwitness.spoofing.base import CountermeasureRecipe, SpoofLabels, SpoofTrainingSet
from earwitness.spoofing.network.examples import Batches, Clip, read_clip, twins_of

with needing_extra("train", "training the network detector"):
    import onnxscript  # noqa: F401  # which the export needs, after the long work

    from earwitness.spoofing.network.fitting import export_graph, fit_weights, in_order

_CLIPS_FILE = "clips"


@dataclass(frozen=True)
class _Clips:
    audio: Sequence[Audio]

    def __getitem__(self, row: int) -> Clip | str:
        return read_clip(self.audio[row])


def train_network(
    data: SpoofTrainingSet, recipe: CountermeasureRecipe, start: NamedArrays | None
) -> tuple[NamedArrays, bytes]:
    """Return the weights of a network trained on all the recordings, and its graph."""
    batches, digest = stored_batches(data, recipe)
    settings = recipe.network.model_dump(exclude={"start"}), batches.library, batches.kinds, recipe.seed
    key = fingerprint("network", digest, settings, arrays=(start or {}).values())
    weights = fit_weights(batches, recipe.network, start, data.cache.checkpoint(key))
    return weights, export_graph(weights, recipe.network)


def stored_batches(data: SpoofTrainingSet, recipe: CountermeasureRecipe) -> tuple[Batches, str]:
    """Decode the recordings into one file of the cache. Return the batches that read it, and a digest of them."""
    recordings, speech, causes = data.recordings, [], list[str | None]()
    digest = fingerprint([(recording.speaker, recording.session, recording.attack) for recording in recordings])
    name = f"{fingerprint([recording.id for recording in recordings])}.{_CLIPS_FILE}"
    with stage("Network's clips", len(recordings)) as advance, data.cache.writing(name) as (file,):
        for clip in in_order(_Clips([recording.audio for recording in recordings]), range(len(recordings))):
            causes.append(clip if isinstance(clip, str) else None)
            if isinstance(clip, Clip):
                file.write(clip.samples.data)
                speech.append(clip.speech)
                digest = fingerprint(digest, arrays=[clip.samples])
            advance(1)
    note_unreadable([cause for cause in causes if cause], len(causes))
    if data.skipped is not None:
        data.skipped.add(zip(recordings, causes, strict=True))
    used: list[Recording] = [recording for recording, cause in zip(recordings, causes, strict=True) if not cause]
    (labels := SpoofLabels.of(used)).check()
    return Batches(
        path=data.cache.folder / name,
        speech=np.concatenate(speech),
        starts=np.cumsum([0, *map(len, speech)]),
        bona_fide=np.flatnonzero(labels.is_bona_fide).tolist(),
        twins=twins_of(used),
        library=SoundLibrary.of(data.augmentation.sounds_from, used),
        kinds=data.augmentation.kinds,
        degraded_share=recipe.network.degraded_share,
        pairs=recipe.network.pairs,
        seed=recipe.seed,
    ), digest

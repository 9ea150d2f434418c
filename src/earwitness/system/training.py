"""Making a system: by training it, or from Kaldi's files."""

from __future__ import annotations

from collections.abc import Mapping, Sequence

from earwitness.data.corpus import CorpusLike, describe_source, read_corpus
from earwitness.data.embeddings import Embeddings
from earwitness.model.encoders import ExtractorLike, open_encoders
from earwitness.model.kaldi_import import model_from_kaldi
from earwitness.model.recipe import RecipeLike, load_recipe
from earwitness.runtime.cache import open_cache
from earwitness.runtime.errors import DataError
from earwitness.runtime.files import PathLike
from earwitness.runtime.workers import ClusterLike, running_on
from earwitness.system.system import System
from earwitness.training.corpus import training_part, without_repeats
from earwitness.training.from_audio import audio_training_data
from earwitness.training.from_embeddings import embedding_training_data, stored_among
from earwitness.training.pipeline import train_model


def train(
    *data: CorpusLike | Embeddings,
    recipe: RecipeLike | None = None,
    settings: Mapping[str, object] | None = None,
    extractor: ExtractorLike | None = None,
    held_out: Sequence[CorpusLike] = (),
    cache: PathLike | None = None,
    resume: PathLike | None = None,
    channel: int | None = None,
    cluster: ClusterLike | None = None,
    device: str | None = None,
) -> System:
    """Train and calibrate a system on labelled audio, or a back end alone on labelled embeddings.

    Args:
        *data: One or more corpora with speaker labels, either all audio or all embeddings. Audio is a folder laid
            out as `speaker/session/file`, a manifest, a Kaldi directory or a list of `Recording`.
        recipe: A recipe's name, a TOML file or a `Recipe`. It is `default` or, if `extractor` is given, `callable`
            for functions and `neural` for ONNX graphs.
        settings: Changes to the recipe, such as `{"ubm.components": 256}`.
        extractor: A pretrained encoder: a function from samples to a vector, an ONNX file, or a mapping from
            subsystem to either.
        held_out: Further corpora of audio that the extractors never learn from. Calibration is fitted to their
            speakers, in place of cross-validation. Give first one whose speakers have several sessions.
        cache: A folder in which to keep features, statistics and checkpoints. The same call then goes on from where
            a killed one stopped, and other recipes reuse what they can.
        resume: A folder for the checkpoints alone.
        channel: The channel, from 1, of recordings that name none.
        cluster: `"local"`, the address of a Dask scheduler, or a Dask client, to work on.
        device: Where the arithmetic runs: `cpu`, `cuda` or `cuda:N`.

    Returns:
        The trained system. Call its `save` method to keep it.

    Raises:
        EarwitnessError: The recipe is invalid, or the data cannot be read, lack labels or are too few.

    Example:
        `train("corpus/", recipe="baseline").save("model.safetensors")`
    """
    chosen = load_recipe(recipe or _usual_recipe(extractor), settings)
    if tables := stored_among(data):
        if extractor is not None or held_out:
            raise DataError(
                f"{tables[0].origin}: holds embeddings already, so it takes no extractor or held-out corpus"
            )
        with running_on(device=None if cluster else device):
            return System(train_model(embedding_training_data(tables, chosen)))
    corpora = [read_corpus(source, channel) for source in held_out]
    speakers = [{str(recording.speaker) for recording in corpus} for corpus in corpora]
    parts = [training_part(source, channel) for source in (*data, *corpora)]
    recordings = without_repeats([recording for part in parts for recording in part])
    where, (chosen, encoders) = ", ".join(dict.fromkeys(map(describe_source, data))), open_encoders(chosen, extractor)
    with running_on(cluster, device), open_cache(cache, resume) as folder:
        return System(train_model(audio_training_data(recordings, chosen, folder, where, encoders, speakers, parts)))


def _usual_recipe(extractor: ExtractorLike | None) -> str:
    """Return the recipe that suits an extractor. Nothing is known of how a function's vectors are best compared."""
    if extractor is None:
        return "default"
    return "callable" if callable(extractor.get("main") if isinstance(extractor, Mapping) else extractor) else "neural"


def import_plda(
    plda: PathLike,
    mean: PathLike | None = None,
    transform: PathLike | None = None,
    normalise_length: bool | None = None,
) -> System:
    """Make a system that scores embeddings as Kaldi's `ivector-plda-scoring` does, with `--num-utts`.

    Args:
        plda: Kaldi's PLDA model, in binary or as text.
        mean: The vector that `ivector-subtract-global-mean` takes away first.
        transform: The matrix that `transform-vec` applies next.
        normalise_length: Whether `ivector-normalize-length` follows. By default it does if there is a mean or a
            transform, as in Kaldi's recipes.

    Returns:
        A system that takes embeddings, and not audio.

    Raises:
        EarwitnessError: A file is not what it should be, or their sizes do not fit one another.
    """
    return System(model_from_kaldi(plda, mean, transform, normalise_length))

"""Set up a neural system: fetch an encoder and corpora, fit a back end, and make it the user's default model."""

import os
import shutil
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path

from filelock import FileLock, Timeout
from platformdirs import user_cache_path

from earwitness.data.corpus import CorpusLike, read_corpus
from earwitness.data.destinations import check_destination
from earwitness.data.embeddings import is_embeddings_file
from earwitness.data.file_kinds import MODEL
from earwitness.data.open_corpora import SETUP_CORPORA, OpenCorpus
from earwitness.data.recording import Recording
from earwitness.evaluation.metrics import DEFAULT_COSTS
from earwitness.model.default import MODEL_VARIABLE, clear_default, kept_file, model_folder, set_default
from earwitness.model.model import Model
from earwitness.model.storage import load_model, save_model
from earwitness.runtime.errors import DataError, WriteError
from earwitness.runtime.files import PathLike, atomic_write
from earwitness.runtime.progress import log
from earwitness.system.encoder_file import EncoderFile, describe_download, fetch_encoder
from earwitness.system.fitting import fit_back_end
from earwitness.system.system import System

_CACHE_VARIABLE = "EARWITNESS_SETUP_CACHE"
_UNPACKED_GROWTH = 1.5  # about the most room that unpacked audio takes, as a multiple of its archives' size


def setup(
    *data: CorpusLike,
    encoder: PathLike = "campplus",
    out: PathLike | None = None,
    force: bool = False,
    corpora: Sequence[OpenCorpus] = SETUP_CORPORA,
    fit: Callable[[Sequence[list[Recording]], str | Path, Path], System] = fit_back_end,
) -> System:
    """Fit a back end on a pretrained encoder, and make the result this user's default model.

    It notes the sizes of its downloads first, and never asks a question. If it fails or is killed, the default stays as
    it was, and the same call goes on from where it stopped.

    Args:
        *data: Corpora of audio with speaker labels, as for `train`. With none, open corpora are downloaded.
        encoder: `campplus` or `resnet34`, which is downloaded, or an ONNX file.
        out: A model file to write, with the encoder's file beside it. The default model is then left alone.
        force: Whether `out` may replace a file that holds something other than a model.
        corpora: The open corpora to download if there are no `data`.
        fit: The function that makes the system, given the corpora, the encoder and a folder for checkpoints.

    Returns:
        The new system, as `load` opens it from its file.

    Raises:
        EarwitnessError: A download fails, the encoder or the data are unusable, or a file cannot be written. It is
            also raised if the model was to be the default, but is uncalibrated or could never accept.

    Example:
        `setup()`, or with no download at all, `setup("corpus/", encoder="encoder.onnx")`
    """
    if out is not None:
        inputs = [encoder, *(source for source in data if isinstance(source, str | os.PathLike))]
        check_destination(out, inputs, kind=MODEL, force=force)
    if stored := [source for source in data if is_embeddings_file(source)]:
        raise DataError(f"{stored[0]}: holds embeddings, but setup takes audio; `train` fits a back end to embeddings")
    given, wanted = [read_corpus(source) for source in data], () if data else corpora
    if not (given or wanted):
        raise DataError("setup needs data, or open corpora to download")
    with _locked_cache() as cache:
        work = cache / "unfinished-setup"
        _announce(describe_download(encoder), wanted, cache, work)
        encoder_file = fetch_encoder(encoder)
        if out is None:
            _make_folder(model_folder())
        else:
            encoder_file.check_room_beside(Path(out))
        fetched = [corpus.fetch(cache, work) for corpus in wanted]
        model = fit(given or fetched, encoder_file.source, work / "checkpoints").model
        saved = _install(model, encoder_file) if out is None else _save(model, encoder_file, Path(out))
        shutil.rmtree(work, ignore_errors=True)
    if wanted:
        log.warning(f"{cache}: keeps the downloads for another setup; no model needs them, so you may delete it")
    return System(saved)


def undo_setup() -> bool:
    """Make the bundled model this user's default again.

    The models that `setup` fitted are kept, so stores and embeddings that were made with them go on working.

    Returns:
        True if a model from `setup` was the default.

    Raises:
        EarwitnessError: The folder of models cannot be changed.
    """
    was_set = clear_default()
    _note_overriding_variable()
    return was_set


@contextmanager
def _locked_cache() -> Iterator[Path]:
    """Yield the folder for downloads and unfinished work, once no other setup is using it."""
    folder = Path(os.environ.get(_CACHE_VARIABLE) or user_cache_path("earwitness", appauthor=False) / "setup")
    _make_folder(folder := folder.expanduser().absolute())
    lock = FileLock(folder / "setup.lock")
    try:
        lock.acquire(blocking=False)
    except Timeout:
        log.warning(f"{folder}: another setup is using it, so this one waits")
        lock.acquire()
    try:
        yield folder
    finally:
        lock.release()


def _make_folder(folder: Path) -> None:
    """Make a folder that only its owner can read, unless it exists, or raise `WriteError` if it cannot be written."""
    try:
        folder.mkdir(0o700, parents=True, exist_ok=True)
    except OSError as error:
        raise WriteError(f"{folder}: this folder cannot be made ({error.strerror})") from error
    if not os.access(folder, os.W_OK):
        raise WriteError(f"{folder}: this folder is not writable")


def _announce(encoder_line: str | None, corpora: Sequence[OpenCorpus], cache: Path, work: Path) -> None:
    """Note what is to be downloaded, and raise `WriteError` if the disk has no room for the corpora."""
    lines, needed_bytes = [encoder_line] if encoder_line else [], 0.0
    for corpus in corpora:
        if corpus.unpacked_in(work).is_dir():
            continue
        lines.append(f"{corpus.name} ({corpus.credit})")
        for archive in corpus.archives:
            missing = archive.missing_bytes(cache)
            progress = f", of which {(archive.size - missing) / 1e6:,.0f} MB is here" if missing < archive.size else ""
            lines.append(f"  {archive.size / 1e6:,.0f} MB{progress}: {archive.shown_address}")
            needed_bytes += missing + _UNPACKED_GROWTH * archive.size
    if needed_bytes:
        lines.append(f"The corpora take about {needed_bytes / 1e6:,.0f} MB in {cache} while setup runs")
    for line in lines and ["setup needs these downloads:", *lines]:
        log.warning(line)
    if needed_bytes > (free_bytes := shutil.disk_usage(cache).free):
        raise WriteError(
            f"{cache}: has {free_bytes / 1e6:,.0f} MB free, and setup needs about {needed_bytes / 1e6:,.0f} MB; "
            f"make room there, or name another folder in {_CACHE_VARIABLE}"
        )


def _install(model: Model, encoder_file: EncoderFile) -> Model:
    """Keep the model among the user's, and make it the default once it has been read back."""
    _check_can_accept(model)
    path = kept_file(model)
    _make_folder(path.parent)
    if isinstance(encoder_file.source, Path):  # so that models calibrated or adapted from this one find the kept file
        settings = model.recipe.encoder.model_copy(update={"source": str(path.with_name(encoder_file.name))})
        model = replace(model, recipe=model.recipe.model_copy(update={"encoder": settings}))
    saved = _save(model, encoder_file, path)
    set_default(path)
    _note_overriding_variable()
    if not saved.detector:
        log.warning("this model has no spoof check; `--model bundled` names one that has")
    return saved


def _save(model: Model, encoder_file: EncoderFile, path: Path) -> Model:
    """Write the encoder's file and then the model beside it, and return the model as it is read back."""
    if not encoder_file.is_at(beside := path.with_name(encoder_file.name)):
        with atomic_write(beside) as file:
            file.write(encoder_file.content)
    save_model(model, path, force=True)  # `out` was checked at the start, and a kept model that is damaged may go
    return load_model(path)


def _check_can_accept(model: Model) -> None:
    """Raise `DataError` if the model gives no verdicts, or could never accept at the default threshold."""
    if model.calibration is None:
        fault = "these speakers are too few to calibrate on"
    elif (bound := model.calibration.calibrator.bounds[1]) <= DEFAULT_COSTS.threshold:
        fault = f"its ratios stop at {bound:+.1f}, so it could never accept at {DEFAULT_COSTS.threshold:+.1f}"
    else:
        return
    raise DataError(
        f"the fitted model was not made the default: {fault}; give more speakers with several sessions each, "
        "or keep it all the same with --out MODEL"
    )


def _note_overriding_variable() -> None:
    if name := os.environ.get(MODEL_VARIABLE):
        log.warning(f"{MODEL_VARIABLE} names {name}, which is used in place of the default until you unset it")

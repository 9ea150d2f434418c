"""Finding an encoder's ONNX file on disk or downloading it, and pinning it to its commit and SHA-256."""

import hashlib
import re
from collections.abc import Sequence
from pathlib import Path

from platformdirs import user_cache_path

from earwitness.extractors.published import PUBLISHED, PublishedEncoder
from earwitness.extractors.settings import EncoderSettings
from earwitness.runtime.errors import ModelError, first_few
from earwitness.runtime.files import file_sha256

MOST_BYTES = 2 << 30  # ONNX's own limit for one file


def encoder_cache() -> Path:
    """Return the user's folder for quantised graphs and for downloads from outside Hugging Face. It may not exist."""
    return user_cache_path("earwitness") / "encoders"


def read_encoder(settings: EncoderSettings, folders: Sequence[Path] = ()) -> tuple[bytes, EncoderSettings]:
    """Return the bytes of the encoder's file, and settings that pin where it came from and its SHA-256.

    A file with the same name and hash in one of the `folders` is preferred to the source.
    """
    source, published = settings.source, PUBLISHED.get(settings.source)
    is_local = not published and (source.lower().endswith(".onnx") or Path(source).is_file())
    pins: dict[str, str] = {}
    if published:
        pins = {"file": published.file, "revision": published.revision, "sha256": published.sha256}
        for key in ["sha256"] if settings.sha256 else pins:  # a hash identifies the file, wherever it was fetched from
            if (given := getattr(settings, key)) not in ("", pins[key]):
                raise ModelError(f"{source}: its {key} is {pins[key]}, but the encoder is pinned to {given}")
    elif is_local:
        pins = {"source": str(Path(source).expanduser().absolute()), "file": "", "revision": ""}
    settings = settings.model_copy(update=pins)

    beside = (folder / Path(settings.file or settings.source).name for folder in folders)
    path = next((name for name in beside if _has_hash(name, settings.sha256)), None)
    if path is None and published:
        path = fetch_published(published)
    elif path is None and not is_local:
        path, settings = _fetch_from_hub(settings)
    content = _read(path := path or Path(settings.source))
    if (digest := hashlib.sha256(content).hexdigest()) != (settings.sha256 or digest):
        raise ModelError(f"{path}: has the SHA-256 {digest}, but the encoder is pinned to {settings.sha256}")
    return content, settings.model_copy(update={"sha256": digest})


def fetch_published(encoder: PublishedEncoder) -> Path:
    """Return the path of a published encoder's file, downloading it unless a cache holds it whole.

    Hugging Face is tried first, and then the encoder's mirror, unless `HF_HUB_OFFLINE` forbids the network.
    """
    mirrored = encoder_cache() / encoder.file
    if _has_hash(mirrored, encoder.sha256):
        return mirrored
    pins = {"file": encoder.file, "revision": encoder.revision, "sha256": encoder.sha256}
    try:
        return _fetch_from_hub(EncoderSettings.model_validate({"source": encoder.repository} | pins))[0]
    except ModelError as refusal:
        import pooch
        from huggingface_hub.constants import HF_HUB_OFFLINE

        if HF_HUB_OFFLINE or not encoder.mirror:
            raise
        try:
            return Path(pooch.retrieve(encoder.mirror, f"sha256:{encoder.sha256}", mirrored.name, mirrored.parent))
        except (OSError, ValueError) as error:  # of the network or the disk, and of the hash
            raise ModelError(f"{refusal}. Nor can {encoder.mirror} be fetched ({_cause(error)})") from error


def _fetch_from_hub(settings: EncoderSettings) -> tuple[Path, EncoderSettings]:
    """Fetch the graph from Hugging Face, and return its path with settings that name its file and its commit.

    The client keeps it in its cache, and a pinned file that is already there needs no network.
    """
    import huggingface_hub as hub

    source, file, digest = settings.source, settings.file, settings.sha256
    # Models of earlier releases hold a hash and no commit. For a published encoder, the commit is known.
    known = [entry.revision for entry in PUBLISHED.values() if (entry.repository, entry.sha256) == (source, digest)]
    revision = settings.revision or next(iter(known), None)
    try:
        revisions = (revision, settings.revision or None) if file and digest else ()
        found = [hub.try_to_load_from_cache(source, file, revision=candidate) for candidate in revisions]
        cached = [Path(name) for name in found if isinstance(name, str)]
        if (path := next((name for name in cached if _has_hash(name, digest)), None)) is None:
            names = [] if file else hub.list_repo_files(source, revision=revision)
            graphs = [file] if file else [name for name in names if name.endswith(".onnx")]
            if len(graphs) != 1:
                raise ModelError(
                    f"{source}: has {len(graphs)} .onnx files, so set encoder.file to one: {first_few(graphs)}"
                )
            path = Path(hub.hf_hub_download(source, file := graphs[0], revision=revision, force_download=bool(cached)))
            if digest and (actual := file_sha256(path)) != digest:
                raise ModelError(
                    f"{source}: its {file} has the SHA-256 {actual}, but the encoder is pinned to {digest}"
                )
    except ModelError:
        raise
    except Exception as error:  # its HTTP library's errors share no other base
        raise ModelError(
            f"{source}: is not an .onnx file, and {file or 'an encoder'} cannot be fetched from a Hugging Face "
            f"repository of that name ({_cause(error)}); encoder.source may name a local copy"
        ) from error
    commit = path.parents[len(Path(file).parts) - 1].name  # the cache's layout is snapshots/COMMIT/FILE
    pins = {"file": file} | ({"revision": commit} if re.fullmatch("[0-9a-f]{40}", commit) else {})
    return path, settings.model_copy(update=pins)


def _read(path: Path) -> bytes:
    """Return the bytes of an encoder file, or raise `ModelError` if it is missing, too large or unreadable."""
    if not path.is_file():
        raise ModelError(f"{path}: no such encoder file; one of that name beside the model would serve too")
    if path.stat().st_size > MOST_BYTES:
        raise ModelError(f"{path}: is past the limit of {MOST_BYTES >> 30} GB for an encoder")
    try:
        return path.read_bytes()
    except OSError as error:
        raise ModelError(f"{path}: cannot be read ({error.strerror})") from error


def _has_hash(path: Path, digest: str) -> bool:
    try:
        return path.is_file() and file_sha256(path) == digest
    except OSError:
        return False


def _cause(error: Exception) -> str:
    return f"{' '.join(str(error).split()):.200}"

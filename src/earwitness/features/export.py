"""Write a corpus's features for other tools."""

from collections.abc import Iterator
from pathlib import Path

from earwitness.audio.htk import write_htk
from earwitness.data.corpus import CorpusLike, read_corpus
from earwitness.data.destinations import check_archive_destination, check_destination
from earwitness.data.file_kinds import FEATURES
from earwitness.data.kaldi import is_kaldi
from earwitness.data.kaldi.archives import write_archive
from earwitness.data.kaldi.matrices import Encoding
from earwitness.features.front_end import FrontEnd
from earwitness.runtime.arrays import Floats
from earwitness.runtime.errors import DataError
from earwitness.runtime.files import PathLike
from earwitness.runtime.progress import log, stage
from earwitness.runtime.threads import map_recordings


def write_features(
    data: CorpusLike,
    path: PathLike,
    front_end: FrontEnd,
    encoding: Encoding = "binary",
    channel: int | None = None,
    *,
    force: bool = False,
) -> None:
    """Write the normalised speech frames of every recording, in Kaldi's or HTK's format.

    A recording with no speech is left out, with a warning. Only their owner can read the files.

    Args:
        data: The corpus, in any form that `read_corpus` accepts.
        path: A Kaldi `.ark` or `.scp` file, or else a folder, which gets `ID.htk` for each recording.
        front_end: The front end that computes the features.
        encoding: How Kaldi's matrices are stored: binary, text or compressed.
        channel: The channel to read, as in `read_corpus`.
        force: Whether to replace files that hold something other than features.

    Raises:
        DataError: If HTK files are to be text or compressed, or an id would name a file outside the folder.
        AudioError: If a recording cannot be read.
        EarwitnessError: If a file cannot be written, or is of another kind.
    """
    recordings = read_corpus(data, channel)

    def features() -> Iterator[tuple[str, Floats]]:
        with stage("Features", len(recordings)) as advance:
            extracted = map_recordings(front_end, [recording.audio for recording in recordings])
            for recording, frames in zip(recordings, extracted, strict=True):
                advance(1)
                if len(frames):
                    yield recording.id, frames
                else:
                    log.warning(f"left out {recording.id}, which has no speech")

    if is_kaldi(path):
        check_archive_destination(path, kind=FEATURES, force=force)
        write_archive(path, features(), encoding)
        return
    if encoding != "binary":
        raise DataError(f"{path}: only a Kaldi .ark or .scp can be text or compressed")
    if Path(path).is_file():
        raise DataError(f"{path}: is a file, but HTK features need a folder, and Kaldi's a name in .ark or .scp")
    files = {recording.id: Path(path, f"{recording.id.lstrip('/')}.htk") for recording in recordings}
    if unfit := [name for name, file in files.items() if not file.resolve().is_relative_to(Path(path).resolve())]:
        raise DataError(f"{path}: the id {unfit[0]!r} would name a file outside this folder")
    for file in filter(Path.exists, files.values()):
        check_destination(file, kind=FEATURES, force=force)
    for name, frames in features():
        files[name].parent.mkdir(parents=True, exist_ok=True)
        write_htk(files[name], frames, front_end.frame_seconds)

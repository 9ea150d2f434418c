"""Open a file's audio tracks according to its content, with libsndfile if possible and otherwise with FFmpeg."""

import io
import math
import os
import re
import stat
import struct
from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, suppress
from dataclasses import replace
from functools import lru_cache, partial
from pathlib import Path
from typing import Any, BinaryIO

import numpy as np

from earwitness.audio.decoders import BLOCK, Decoder, check_layout, report_loss, resampled_blocks, to_float
from earwitness.audio.names import ENCODINGS, RawFormat
from earwitness.audio.ogg import ogg_parts
from earwitness.audio.parts import Part, PartReader, read_at, uncompressed_parts
from earwitness.runtime.arrays import Floats
from earwitness.runtime.errors import AudioError
from earwitness.runtime.files import RAW_SUFFIXES

_HEADER = (
    rb"(?s)(?:RIF[FX]|RF64).{4}WAVE|riff\x2e\x91|fLaC|OggS|NIST_1A\n|FORM.{4}AIF|caff\0|\.snd\0|#!AMR|wvpk|"
    rb"\x1a\x45\xdf\xa3|ID3[\2-\4]\0|.{4}ftyp|\xff.{3,37}(?:Xing|Info)\0\0\0"
)
# A plain PCM format chunk for 16 bits, and the size of any list of tags that follows it.
_PLAIN_WAV = re.compile(rb"(?s)RIFF.{4}WAVEfmt \x10\0\0\0\x01\0(.{12})\x10\0(?:LIST(.{4}))?")
_HEAD_BYTES = 512
_REMEMBERED_OGG_BYTES = 1 << 20  # the pages of a longer file are checked once, however many spans are read from it
_MOST_PARTS = 10_000


def has_header(content: bytes) -> bool:
    """Return True if the bytes start as one of the common audio formats does."""
    return re.match(_HEADER, content) is not None


@contextmanager
def file_tracks(source: Path | bytes, raw: str | None = None) -> Iterator[list[Decoder]]:
    """Open a file, and yield a decoder for each audio track. `raw` is its format if it turns out to have no header.

    Neither library gets the file's name, because from a name they would guess at headerless formats.
    """
    raw_format, notes = None if raw is None else RawFormat.parse(raw), list[str]()
    with io.BytesIO(source) if isinstance(source, bytes) else _open_regular(source) as file:
        head, size = file.read(_HEAD_BYTES), file.seek(0, io.SEEK_END)
        if plain := _plain_wav(file, head, size):
            yield [plain]
            return
        if raw_format and not has_header(head):
            check_layout(raw_format.rate, raw_format.channels)
            with _open_raw(file, raw_format) as sound:
                yield [Decoder(sound.samplerate, sound.channels, partial(_read_sound, sound), _seconds(sound))]
            return
        if not head.startswith(b"OggS"):
            parts = [*uncompressed_parts(file, head, size)] or [Part(0, 0)]
        elif isinstance(source, Path) and size > _REMEMBERED_OGG_BYTES:
            parts = _remembered_ogg_parts(source.absolute(), size, os.fstat(file.fileno()).st_mtime_ns)
        else:
            parts = ogg_parts(file, size)
        if len(parts) > 1:
            yield _joined_tracks(file, parts, notes)
            return
        suffix = source.suffix.lower() if isinstance(source, Path) else ""
        raw_suffix = suffix if suffix in RAW_SUFFIXES and not has_header(head) else None
        part = replace(parts[0], needs_ffmpeg=True) if head.startswith((b"\xff", b"ID3")) else parts[0]  # MP3
        with _part_tracks(file, part, notes, part.stop - part.start == size, raw_suffix) as tracks:
            yield tracks


def _open_regular(path: Path) -> BinaryIO:
    """Open a regular file with no buffer, or raise `AudioError`."""
    try:
        if not stat.S_ISREG(path.stat().st_mode):
            raise AudioError(
                "is a folder, a pipe or a device; give a file, or - for standard input where that is taken"
            )
        return io.FileIO(path)
    except OSError as error:
        raise AudioError(str(error.strerror).lower()) from error


def _plain_wav(file: BinaryIO, head: bytes, size: int) -> Decoder | None:
    """Return a decoder if this is a finished 16-bit WAV file that ends with its samples, which most corpora consist of.

    Its samples are read as they lie, since opening a short file with libsndfile takes longer than reading it.
    """
    if not (match := _PLAIN_WAV.match(head)):
        return None
    channels, rate, _, frame_bytes = struct.unpack("<HIIH", match[1])
    start = match.end() + int.from_bytes(match[2] or b"", "little") + 8
    if not (rate and 0 < frame_bytes == 2 * channels and start <= size < 1 << 32):
        return None
    if head[start - 8 : start] != b"data" + (size - start).to_bytes(4, "little"):
        return None
    frames = (size - start) // frame_bytes

    def read(first: int, stop: int) -> Iterator[Floats]:
        stop = min(stop, frames)
        for at in range(first, stop, BLOCK):
            data = read_at(file, start + at * frame_bytes, min(BLOCK, stop - at) * frame_bytes)
            yield to_float(np.frombuffer(data, "<i2", len(data) // frame_bytes * channels).reshape(-1, channels))

    return Decoder(rate, channels, read, frames / rate)


@lru_cache(64)
def _remembered_ogg_parts(path: Path, size: int, modified: int) -> list[Part]:
    with _open_regular(path) as file:
        return ogg_parts(file, size)


def _whole(file: BinaryIO) -> BinaryIO | int:
    """Rewind a file, and return it as libsndfile reads it fastest: as a descriptor, which libsndfile closes."""
    file.seek(0)
    return file if isinstance(file, io.BytesIO) else os.dup(file.fileno())


def _open_raw(file: BinaryIO, raw: RawFormat) -> Any:
    """Open samples that have no header with libsndfile."""
    import soundfile

    subtype, order = ENCODINGS[raw.encoding]
    try:
        return soundfile.SoundFile(_whole(file), "r", raw.rate, raw.channels, subtype, order, "RAW")
    except soundfile.LibsndfileError as error:
        raise AudioError(f"cannot be read as {raw.channels} channels of {raw.encoding}") from error


@contextmanager
def _part_tracks(
    file: BinaryIO, part: Part, notes: list[str], is_whole: bool = False, raw_suffix: str | None = None
) -> Iterator[list[Decoder]]:
    """Open the tracks of one part. `raw_suffix` is the file's suffix, if that says that it may have no header."""
    import soundfile

    sound = None
    # libsndfile stops an MP3 at a length that it may only have guessed, and tells MPC2K by just two bytes.
    if not part.needs_ffmpeg:
        with suppress(soundfile.LibsndfileError):
            sound = soundfile.SoundFile(_whole(file) if is_whole and not part.patches else PartReader(file, part))
    if sound is not None and (container := sound.format) in ("MP3", "MPC2K" if raw_suffix else ""):
        sound = sound.close()
    if sound is None:
        with _ffmpeg_tracks(file, part, notes, raw_suffix) as tracks:
            yield [_with_losses(track, part) for track in tracks]
        return

    def read_flac(first: int, stop: int) -> Iterator[Floats]:
        # libsndfile fails on sound files whose header has the wrong length or none, or stops at that length.
        with suppress(AudioError):
            for block in _read_sound(sound, first, stop):
                first += len(block)
                yield block
            if first >= stop or (first == sound.frames and file.tell() == part.stop):
                return
        with _ffmpeg_tracks(file, part, notes) as tracks:
            yield from tracks[0].read(first, stop)

    with sound:
        read = read_flac if container == "FLAC" else partial(_read_sound, sound)
        yield [_with_losses(Decoder(sound.samplerate, sound.channels, read, _seconds(sound), notes), part)]


def _ffmpeg_tracks(
    file: BinaryIO, part: Part, notes: list[str], raw_suffix: str | None = None
) -> AbstractContextManager[list[Decoder]]:
    """Open a part with FFmpeg, which is imported only now since most recordings do without it."""
    from earwitness.audio.ffmpeg import ffmpeg_tracks

    return ffmpeg_tracks(file, part, notes, raw_suffix)


def _seconds(sound: Any) -> float:
    """Return the duration that libsndfile gives, or 0 if it does not know."""
    return sound.frames / sound.samplerate if sound.frames < 1 << 62 else 0


def _read_sound(sound: Any, first: int, stop: int) -> Iterator[Floats]:
    """Yield a range of the samples of an open `SoundFile`."""
    import soundfile

    # NumPy converts 16-bit samples several times as fast as libsndfile does.
    dtype = "int16" if sound.subtype == "PCM_16" else "float32"
    stop = min(stop, sound.frames)
    if first >= stop:
        return
    try:
        position = sound.seek(first) if first and sound.seekable() else 0
        # soundfile seeks before and after every read of a file that can seek. That takes time, and after a pause in
        # an Ogg stream it goes back and repeats audio.
        sound.seekable = lambda: False
        while position < stop and len(block := sound.read(min(BLOCK, stop - position), dtype, always_2d=True)):
            yield to_float(block[max(first - position, 0) :])
            position += len(block)
    except soundfile.LibsndfileError as error:
        raise AudioError(f"is damaged ({error.error_string})") from error


def _with_losses(track: Decoder, part: Part) -> Decoder:
    """Return a decoder that also reports what the part is known to have lost, if that lies in the range it reads."""
    if not (part.holes or part.is_truncated):
        return track
    granule_rate = part.granule_rate or track.rate
    origin = max(part.granules / granule_rate - track.seconds, 0) if track.seconds else 0

    def read(first: int, stop: int) -> Iterator[Floats]:
        losses = []
        for hole in part.holes:
            at = max(hole.first / granule_rate - origin, 0)
            seconds = math.inf if hole.stop is None else (hole.stop - hole.first) / granule_rate
            losses += [(at, seconds)] * (at < stop / track.rate and first / track.rate < at + seconds)
        if losses:
            total = sum(seconds for _, seconds in losses)
            report_loss(track.notes, losses[0][0], total if total < math.inf else None)
        for block in track.read(first, stop):
            first += len(block)
            yield block
        if part.is_truncated and first < stop and not track.notes:
            track.notes.append(f"is cut short at {first / track.rate:.1f} s, and the rest is lost")

    return replace(track, read=read)


def _joined_tracks(file: BinaryIO, parts: Sequence[Part], notes: list[str]) -> list[Decoder]:
    """Return decoders that read the parts one after another, at the highest rate and the most channels of any.

    Only one part is open at a time. A header's length may be wrong, so a span is found by decoding from the start.
    """
    if len(parts) > _MOST_PARTS:
        raise AudioError(f"joins more than {_MOST_PARTS:,} recordings")
    layouts = []
    for part in parts:
        with _part_tracks(file, part, notes) as tracks:
            layouts.append([(track.rate, track.channels, track.seconds) for track in tracks])
    if len({len(tracks) for tracks in layouts}) > 1:
        raise AudioError("joins recordings that have different numbers of audio tracks")

    def read(index: int, rate: int, channels: int, first: int, stop: int) -> Iterator[Floats]:
        position = 0
        for number, part in enumerate(parts, 1):
            place, part_notes = f"in part {number} of {len(parts)}, from {position / rate:.1f} s", list[str]()
            try:
                with _part_tracks(file, part, part_notes) as tracks:
                    track = tracks[index]
                    check_layout(track.rate, track.channels)
                    blocks = track.read(0, math.ceil((stop - position) * track.rate / rate))
                    for block in resampled_blocks(blocks, track.rate, rate, track.channels):
                        span = block[max(first - position, 0) : max(stop - position, 0)]
                        yield span[:, np.arange(channels) % track.channels]
                        position += len(block)
            except AudioError as error:  # its times, and so any remedy, count from the start of the part
                raise AudioError(f"{place}: {str(error).partition('; ')[0]}") from error.__cause__
            notes.extend(f"{place}: {note}" for note in part_notes)
            if position >= stop:
                return

    joined = []
    for index, layout in enumerate(zip(*layouts, strict=True)):
        rates, counts, seconds = zip(*layout, strict=True)
        joined.append(
            Decoder(max(rates), max(counts), partial(read, index, max(rates), max(counts)), sum(seconds), notes)
        )
    return joined

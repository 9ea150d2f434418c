"""Find the recordings that lie end to end in a file, and mend the sizes that a stopped recorder left in a header."""

import io
import re
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any, BinaryIO, Literal, NamedTuple

TAG_STARTS = (b"ID3", b"TAG", b"APETAGEX", b"LYRICSBEGIN")
_MOST_PADDING = 4096  # bytes after the samples that may fill a disk block, and are too few to matter
_MOST_CHUNKS = 1000
_PLACEHOLDER_BYTES = 0x7F00_0000  # programs that write to a pipe claim about 2 GB or 4 GB, or more

type _Read = Callable[[int, int], bytes]  # gives a count of bytes from an offset


class Hole(NamedTuple):
    """A hole is a stretch of an Ogg stream that is lost, between two granule positions. `stop` is None if unknown."""

    first: int
    stop: int | None


@dataclass(frozen=True)
class Part:
    """A part is a range of a file's bytes that is a whole audio file by itself.

    Attributes:
        start: The offset of its first byte.
        stop: The offset after its last byte.
        patches: Bytes to read in place of those at these offsets of the file.
        needs_ffmpeg: Whether libsndfile would open it and then miss some of its audio.
        is_truncated: Whether it ends before its header or its last page says.
        holes: The stretches that are lost.
        granules: The last granule position of an Ogg stream.
        granule_rate: The granule positions in a second, or 0 if that is the sample rate.
    """

    start: int
    stop: int
    patches: tuple[tuple[int, bytes], ...] = ()
    needs_ffmpeg: bool = False
    is_truncated: bool = False
    holes: tuple[Hole, ...] = ()
    granules: int = 0
    granule_rate: int = 0


def read_at(file: BinaryIO, offset: int, count: int) -> bytes:
    file.seek(offset)
    return file.read(count)


class PartReader(io.RawIOBase):
    """This read-only file shows one part of another file, with its patches, and keeps a position of its own."""

    def __init__(self, file: BinaryIO, part: Part) -> None:
        self.file, self.part, self.position, self.size = file, part, 0, part.stop - part.start

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = io.SEEK_SET) -> int:
        self.position = min(max(0, offset + (0, self.position, self.size)[whence]), 1 << 62)
        return self.position

    def read(self, size: int = -1) -> bytes:
        start = self.part.start + min(self.position, self.size)
        data = read_at(self.file, start, min(self.size if size < 0 else size, self.part.stop - start))
        for offset, patch in self.part.patches:
            if -len(patch) < (at := offset - start) < len(data):
                data = (data[: max(at, 0)] + patch[max(-at, 0) :] + data[at + len(patch) :])[: len(data)]
        self.position += len(data)
        return data

    def readinto(self, buffer: Any) -> int:
        data = self.read(len(buffer))
        buffer[: len(data)] = data
        return len(data)


class _Chunks(NamedTuple):
    """This class describes a container that is a sequence of chunks, each with an id and a size before its content.

    `first` is the offset of the first chunk, and `samples` starts the id of the one that holds the samples. A size
    counts `overhead` bytes beyond the content, and chunks start at multiples of `alignment`.
    """

    first: int
    samples: bytes
    order: Literal["little", "big"]
    id_bytes: int = 4
    size_bytes: int = 4
    alignment: int = 2
    overhead: int = 0


_CONTAINERS = {
    b"RIFF": _Chunks(12, b"data", "little"),
    b"RF64": _Chunks(12, b"data", "little"),
    b"RIFX": _Chunks(12, b"data", "big"),
    b"FORM": _Chunks(12, b"SSND", "big"),
    b"caff": _Chunks(8, b"data", "big", size_bytes=8, alignment=1),
    b"riff": _Chunks(40, b"data", "little", id_bytes=16, size_bytes=8, alignment=8, overhead=24),
}


def uncompressed_parts(file: BinaryIO, head: bytes, size: int) -> Iterator[Part]:
    """Yield the parts of a WAV, RF64, Wave64, AIFF, CAF or AU file. Any other file is one part, as it stands.

    `head` is the start of the file, which for most files is all that has to be read.
    """

    def read(offset: int, count: int) -> bytes:
        return head[offset : offset + count] if offset + count <= len(head) else read_at(file, offset, count)

    start = 0
    while start < size:
        yield (part := _part_at(read, start, size))
        start = part.stop


def _part_at(read: _Read, start: int, size: int) -> Part:
    """Return the part that begins at `start`.

    A recorder writes the size of the samples when it closes the file, or now and then. So if what follows that size
    is not a chunk, a tag or another file, it is more samples, and the size is patched to reach the end of the file.
    """
    head = read(start, 36)
    if (magic := head[:4]) == b".snd":
        is_stale = int.from_bytes(head[4:8]) + int.from_bytes(head[8:12]) + _MOST_PADDING < size - start
        return Part(start, size, ((start + 8, b"\xff" * 4),) if is_stale or not any(head[8:12]) else ())
    if not (layout := _CONTAINERS.get(magic)):
        return Part(start, size)
    chunks = _walk(read, layout, start, start + layout.first, size)
    if not (found := next((chunk for chunk in chunks if chunk[0] == layout.samples), None)):
        return Part(start, size)
    _, content, length = found
    size_at, total_at, width = content - layout.size_bytes, start + layout.id_bytes, layout.size_bytes
    if magic == b"RF64":
        size_at, total_at, width, length = start + 28, start + 20, 8, int.from_bytes(head[28:], "little")
    if (end := content + length) >= size:
        return Part(start, size, is_truncated=end > size + _MOST_PADDING and length < _PLACEHOLDER_BYTES)

    is_unset = length <= 8  # AIFF and CAF count a few bytes before the samples
    for after in dict.fromkeys((end + (start - end) % layout.alignment, end)):  # some writers leave the padding out
        if read(after, 16).startswith(TAG_STARTS):
            return Part(start, size)
        has_chunks = False
        for name, at, count in _walk(read, layout, start, after, size):
            if name == magic:
                return Part(start, at - layout.id_bytes - layout.size_bytes)
            if not re.fullmatch(rb"[\w ]{4}", name) or (at + count > size + 1 and name not in (b"LIST", b"id3 ")):
                break
            has_chunks = True
        if has_chunks:
            return Part(start, size)
    if size - end <= _MOST_PADDING and not is_unset:
        return Part(start, size)

    most = 256**width - 1
    sizes = {size_at: size - content + layout.overhead}
    if magic != b"caff":
        sizes[total_at] = size - start - 8 * (not layout.overhead)
    patches = tuple((at, min(value, most).to_bytes(width, layout.order)) for at, value in sizes.items())
    return Part(start, size, patches, needs_ffmpeg=size - content > most)


def _walk(read: _Read, layout: _Chunks, start: int, offset: int, size: int) -> Iterator[tuple[bytes, int, int]]:
    """Yield the id, the content's offset and the claimed length of each chunk from `offset`, in a file at `start`."""
    header_bytes = layout.id_bytes + layout.size_bytes
    for _ in range(_MOST_CHUNKS):
        if (content := offset + header_bytes) > size:
            return
        header = read(offset, header_bytes)
        length = max(0, int.from_bytes(header[layout.id_bytes :], layout.order) - layout.overhead)
        yield header[:4], content, length
        offset = content + length + (start - content - length) % layout.alignment

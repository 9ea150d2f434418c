"""Read the pages of an Ogg file (RFC 3533), to find the streams that are chained in it and the pages that are lost.

libsndfile stops after the first stream of a chain, and steps over lost pages and pauses without an error.
"""

import struct
import zlib
from collections.abc import Iterator
from itertools import pairwise
from typing import BinaryIO, NamedTuple

from earwitness.audio.decoders import LEAST_GAP_SECONDS
from earwitness.audio.parts import TAG_STARTS, Hole, Part, read_at
from earwitness.runtime.errors import AudioError

_CAPTURE = b"OggS\0"
_HEADER = struct.Struct("<5sBqIIIB")  # capture and version, flags, granule position, serial, sequence, CRC, segments
_BEGINS, _ENDS = 2, 4
_REVERSED_BITS = bytes(int(f"{byte:08b}"[::-1], 2) for byte in range(256))
_OPUS_GRANULE_RATE = 48_000
_SEARCH_BYTES = 1 << 16
_MOST_BAD_PAGES = 1000
_MOST_PADDING = 4096


class _Page(NamedTuple):
    """A page lies between two offsets. `granule` counts its stream's samples so far, or is −1 if no packet ends."""

    start: int
    stop: int
    flags: int
    granule: int
    serial: int
    sequence: int
    packets: int
    is_opus_header: bool


def ogg_parts(file: BinaryIO, size: int) -> list[Part]:
    """Return a part for each link of the chain. A link starts with the first pages of its streams."""
    parts, link = [], list[_Page]()
    for page in _pages(file, size):
        if link and page.flags & _BEGINS and not link[-1].flags & _BEGINS:
            parts.append(_part_of(file, link, page.start, size))
            link = []
        link.append(page)
    return [*parts, _part_of(file, link, size, size)] if link else [Part(0, size)]


def _part_of(file: BinaryIO, pages: list[_Page], stop: int, size: int) -> Part:
    """Describe the link that has these sound pages, and that reaches to the offset `stop`."""
    streams = {page.serial for page in pages if page.flags & _BEGINS}
    holes, granule, latest = [], 0, dict[int, _Page]()
    for before, page in zip([pages[0], *pages], pages, strict=False):
        previous, latest[page.serial] = latest.get(page.serial), page
        if page.serial not in streams:  # the start of the next link is lost
            holes += [] if previous else [Hole(granule, None)]
            continue
        # A recording of a broadcast has the headers, and then goes on from the page that was being sent.
        joins_broadcast = not granule and page.start == before.stop
        if previous and page.sequence > previous.sequence + 1 and not joins_broadcast:
            holes.append(Hole(granule, page.granule if 0 < granule < page.granule else None))
        granule = max(granule, page.granule)

    last = pages[-1]
    rest = read_at(file, last.stop, min(stop - last.stop, _HEADER.size + 255))
    is_truncated = bool(rest) and _CAPTURE.startswith(rest[:5]) and last.stop + _page_bytes(rest) > stop
    is_padding = last.flags & _ENDS and (stop == size or stop - last.stop <= _MOST_PADDING)
    if rest and not (is_truncated or is_padding or rest.startswith(TAG_STARTS)):
        holes.append(Hole(granule, None))
    if len(streams) > 1:  # each stream has granule positions of its own, so a hole's time is not known
        holes, granule = [Hole(0, None)] * bool(holes), 0
    return Part(
        pages[0].start,
        last.stop,
        needs_ffmpeg=len(streams) > 1 or (pages[0].is_opus_header and _has_pauses(pages)),
        is_truncated=is_truncated,
        holes=tuple(holes),
        granules=granule,
        granule_rate=_OPUS_GRANULE_RATE if pages[0].is_opus_header else 0,
    )


def _has_pauses(pages: list[_Page]) -> bool:
    """Return True if an Opus page lasts longer than its packets do, as in a call that sends nothing in silence."""
    steps = [
        (page.granule - previous.granule, page.packets)
        for previous, page in pairwise(pages)
        if previous.granule > 0 and page.packets and page.sequence == previous.sequence + 1
    ]
    usual = sorted(samples / packets for samples, packets in steps)[(len(steps) - 1) // 2] if steps else 0
    return any(samples - packets * usual > LEAST_GAP_SECONDS * _OPUS_GRANULE_RATE for samples, packets in steps)


def _pages(file: BinaryIO, size: int) -> Iterator[_Page]:
    """Yield the pages whose checksums are right, searching for the next one after any damage."""
    offset = bad_pages = 0
    while offset + _HEADER.size <= size:
        if (head := read_at(file, offset, _HEADER.size + 255)).startswith(_CAPTURE):
            _, flags, granule, serial, sequence, checksum, segments = _HEADER.unpack_from(head)
            page = read_at(file, offset, _page_bytes(head))
            if _checksum(page) == checksum:
                is_opus_header = page.startswith(b"OpusHead", _HEADER.size + segments)
                packets = segments - page.count(255, _HEADER.size, _HEADER.size + segments)
                yield _Page(offset, offset + len(page), flags, granule, serial, sequence, packets, is_opus_header)
                offset += len(page)
                continue
            if (bad_pages := bad_pages + 1) > _MOST_BAD_PAGES:
                raise AudioError(f"is damaged in more than {_MOST_BAD_PAGES:,} places")
        found = read_at(file, offset + 1, _SEARCH_BYTES + len(_CAPTURE)).find(_CAPTURE)
        offset += 1 + (_SEARCH_BYTES if found < 0 else found)


def _page_bytes(head: bytes) -> int:
    """Return the length of the page that starts with `head`, from its table of segments."""
    segments = head[_HEADER.size - 1] if len(head) >= _HEADER.size else 0
    return _HEADER.size + segments + sum(head[_HEADER.size : _HEADER.size + segments])


def _checksum(page: bytes) -> int:
    """Compute a page's CRC. It is zlib's polynomial with the bits in the other order, and with no inversions."""
    mirrored = (page[:22] + bytes(4) + page[26:]).translate(_REVERSED_BITS)
    crc = zlib.crc32(mirrored, 0xFFFF_FFFF) ^ 0xFFFF_FFFF
    return int.from_bytes(crc.to_bytes(4, "little").translate(_REVERSED_BITS))

"""Decode the audio tracks of a file with FFmpeg, and account for the audio that damage has cost.

FFmpeg steps over what it cannot read, often with no error. So a loss is told from the packets: by bytes that decode
to nothing, or by a jump in the timestamps across bytes that no packet covers. A jump with no such bytes is a pause
in the recording.
"""

import math
import re
from collections.abc import Iterator
from contextlib import contextmanager
from fractions import Fraction
from functools import partial
from itertools import chain, groupby
from typing import Any, BinaryIO

import av
import numpy as np

from earwitness.audio.decoders import BLOCK, LEAST_GAP_SECONDS, MOST_LOST_SECONDS, Decoder, report_loss, to_float
from earwitness.audio.names import raw_remedy
from earwitness.audio.parts import Part, PartReader, read_at
from earwitness.runtime.arrays import Floats
from earwitness.runtime.errors import AudioError

# Only containers that hold their own audio. Playlists and scripts (hls, concat) would open other files.
_WITH_HEADERS = "aiff,amr,ape,asf,au,avi,caf,flac,flv,matroska,mov,mxf,nistsphere,nut,ogg,rm,shn,tta,w64,wav,wv"
_WITHOUT_HEADERS = "aac,ac3,dts,eac3,loas,mp3,mpeg,mpegts"  # told by sync words, which raw samples have by chance
_INDEXED = ("mov", "matroska", "mp3")  # where a seek lands at a known time
_TIMED = ("mov", "matroska", "flac", "asf", "flv", "ogg")  # where a player follows the timestamps across a gap
_WITHOUT_INDEX = (*_WITHOUT_HEADERS.split(","), "matroska", "flac", "amr")  # no long table follows the audio
_PRE_ROLL_SECONDS = 2  # decoded before a span, so that the codec has settled
_MOST_FRAMING_BYTES = 256
_MOST_MP3_FRAME_BYTES = 2881
_MOST_AMR_PAUSE_BYTES = 6
_MATROSKA_SEGMENT = b"\x18\x53\x80\x67"
# The ids of the EBML header, Void, CRC-32, SeekHead, Info, Tracks, Chapters, Attachments, Tags and Cues.
_MATROSKA_HEADERS = tuple(
    map(bytes.fromhex, "1a45dfa3 ec bf 114d9b74 1549a966 1654ae6b 1043a770 1941a469 1254c367 1c53bb6b".split())  # noqa: SIM905
)
# Before version 19, PyAV raises for a tag that is not UTF-8 unless it is told otherwise.
_TOLERANT_OF_TAGS: dict[str, Any] = {"metadata_errors": "ignore"} if int(av.__version__.split(".")[0]) < 19 else {}
_TAG = re.compile(rb"(?s)ID3[\2-\4]\0.(?P<id3>[\0-\x7f]{4})|APETAGEX.{4}(?P<ape>.{4})|TAG.{125}\Z|\ATAG|LYRICSBEGIN")


@contextmanager
def ffmpeg_tracks(file: BinaryIO, part: Part, notes: list[str], raw_suffix: str | None) -> Iterator[list[Decoder]]:
    """Open a part of a file, and yield a decoder for each audio track whose codec is known.

    `raw_suffix` is the file's suffix, if that says that it may have no header.
    """
    formats = _WITH_HEADERS if raw_suffix else f"{_WITH_HEADERS},{_WITHOUT_HEADERS}"

    def opened() -> Any:
        # With `options`, which also go to every stream, PyAV before 18 crashes on a stream that appears late.
        whitelist = {"format_whitelist": formats}
        try:
            return av.open(PartReader(file, part), "r", container_options=whitelist, **_TOLERANT_OF_TAGS)
        except (av.FFmpegError, OSError) as error:
            if raw_suffix:
                raise AudioError(f"is not audio with a header; {raw_remedy(raw_suffix)}") from error
            raise AudioError("is not audio in a known format, or its header is damaged") from error

    def read(index: int, rate: int, layout: Any, first: int, stop: int) -> Iterator[Floats]:
        with unread.pop() if unread else opened() as container:
            try:
                reading = _Reading(container, container.streams[index], PartReader(file, part), first / rate)
                yield from reading.blocks(rate, layout, first, stop)
                reading.report(notes)
            except AudioError:
                raise
            except (av.FFmpegError, OSError, ValueError) as error:
                raise AudioError(f"is damaged ({getattr(error, 'strerror', error)})") from error

    with opened() as container:
        head, unread = read_at(file, part.start, 1024), [container]
        if head.startswith(b"NIST_1A") and b"law,embedded-shorten" in head:
            raise AudioError("is mu-law SPHERE compressed with shorten; convert it with `sph2pipe -f wav`")
        seconds, tracks = (container.duration or 0) / av.time_base, []
        for stream in container.streams.audio:
            if (codec := stream.codec_context) is not None and (rate := codec.sample_rate):
                reader = partial(read, stream.index, rate, codec.layout)
                tracks.append(Decoder(rate, codec.layout.nb_channels, reader, seconds, notes))
        if not tracks:
            raise AudioError("has no audio track that can be decoded")
        yield tracks


def _end_of_matroska_header(file: PartReader) -> int:
    """Return the offset at which the first cluster of packets should be (RFC 9559), whether or not it is sound."""
    offset = 0
    for _ in range(100):
        file.seek(offset)
        element = file.read(12)
        name = next(filter(element.startswith, (*_MATROSKA_HEADERS, _MATROSKA_SEGMENT)), None)
        if not name or len(element) < 12:
            break
        width = 9 - element[len(name)].bit_length()  # the place of the first bit that is set gives the size's width
        size = int.from_bytes(element[len(name) : len(name) + width]) % (1 << 7 * width)
        offset += len(name) + width + (0 if name == _MATROSKA_SEGMENT else size)
    return offset


class _Reading:
    """A reading is one pass over a track, which keeps count of what is lost from `start` seconds on.

    Attributes:
        time: The time that the frames have reached, in seconds from the start of the track.
        offset: The end of the latest packet of any stream, in bytes.
        skipped: The bytes that no packet covered since the latest frame.
        undecoded: The bytes of the track's packets that gave no audio since the latest frame.
        losses: The time and the duration of each loss.
    """

    def __init__(self, container: Any, stream: Any, file: PartReader, start: float) -> None:
        self.container, self.stream, self.file, self.start = container, stream, file, start
        self.format = container.format.name.split(",")[0]
        self.origin = float((stream.start_time or 0) * (stream.time_base or 0))
        self.time = self.decoded_seconds = self.latest_timestamp = 0.0
        self.offset = self.skipped = self.most_skipped = self.undecoded = self.decoded_bytes = self.tag_end = 0
        self.first_offset: int | None = None
        self.losses: list[tuple[float, float]] = []
        self.has_ended = self.has_failed = False

    def blocks(self, rate: int, layout: Any, first: int, stop: int) -> Iterator[Floats]:
        """Yield a range of samples. Files that were joined may change rate or layout, and are converted to these."""
        frames = self._frames_from_start()
        position = round(self.time * rate)
        for block in self._converted(self._until(frames, stop / rate), rate, layout):
            yield to_float(block[max(first - position, 0) : max(stop - position, 0)])
            if (position := position + len(block)) >= stop:
                return

    def report(self, notes: list[str]) -> None:
        """Raise `AudioError` for a large loss, and note a small one or a file that was cut short."""
        junk = self.undecoded + self.file.size - max(self.offset, self.tag_end) if self.has_ended else 0
        trailing = self._seconds_in(junk) if self.offset and junk > self._framing() else 0
        if self.format == "aac":  # its positions leave out what was stepped over, be it damage or a stream's many tags
            if self.losses:
                self.losses.append((self.time, trailing))
            trailing *= not self.losses and junk > self.file.size // 20
        if self.losses:
            report_loss(notes, self.losses[0][0], sum(seconds for _, seconds in self.losses))
        if not self.has_ended:
            return
        if (missing := self._missing_seconds()) is None:
            if (self.has_failed and trailing > MOST_LOST_SECONDS) or (self.undecoded and not self.decoded_seconds):
                report_loss(notes, self.time, None)
            elif trailing > MOST_LOST_SECONDS and self.format in _WITHOUT_INDEX:
                notes.append(f"has {junk:,} bytes that are not audio, so about {trailing:.1f} s may be lost")
        elif missing > MOST_LOST_SECONDS:
            if self.has_failed or self.undecoded or (trailing > missing / 2 and self.format != "mov"):
                report_loss(notes, self.time, missing)
            notes.append(f"is cut short at {self.time:.1f} s, and lacks {missing:.1f} s that its header gives")

    def _frames_from_start(self) -> Iterator[Any]:
        """Return the frames from a little before `start` if a seek can find them, and otherwise all of them."""
        if self.start > 2 * _PRE_ROLL_SECONDS and self.format in _INDEXED:
            tick = self.stream.time_base or Fraction(1, self.stream.codec_context.sample_rate)
            if self.format == "matroska" and (opening := next(self._decoded(), None)) is not None:
                self.origin = opening.time or 0  # the stream's start time misses that of Opus by its delay
            for target in (self.start - _PRE_ROLL_SECONDS, 0):  # a seek into damage lands after it
                self.container.seek(int((self.origin + target) / tick), stream=self.stream)
                self.offset = self.skipped = self.undecoded = 0
                self.has_ended = self.has_failed = False
                frames = self._decoded()
                if (landing := next(frames, None)) is not None and (landing.time or 0) - self.origin <= self.start:
                    self.time = (landing.time or 0) - self.origin
                    return chain([landing], frames)
            return frames
        if self.format == "matroska":
            self.offset = _end_of_matroska_header(self.file)
        elif self.format == "asf":  # the header object gives its size, and the data object's header follows
            self.offset = int.from_bytes(self.file.read(24)[16:], "little") + 50
        return self._decoded()

    def _decoded(self) -> Iterator[Any]:
        """Yield the track's frames, and count the bytes that give none."""
        for packet in self._packets():
            if packet is not None and self.format in ("mp3", "aac") and (packet.pos or 0) + packet.size <= self.tag_end:
                continue
            try:
                frames, size = self.stream.codec_context.decode(packet), packet.size if packet is not None else 0
            except av.FFmpegError:
                frames, size = self._comfort_noise(packet)
            # Junk before an MP3 frame's sync word comes in that frame's packet, which may still decode.
            if packet is not None and (not size or (self.format == "mp3" and memoryview(packet)[0] != 0xFF)):
                self.undecoded += 0 if self._holds_tag(packet) else packet.size
            else:
                self.decoded_bytes += size
            yield from frames
        self.has_ended = True

    def _comfort_noise(self, packet: Any) -> tuple[list[Any], int]:
        """Return silence and the packet's size for AMR's frames of a pause, which only the newest FFmpeg decodes."""
        codec = self.stream.codec_context
        if packet is None or not codec.name.startswith("amr") or packet.size > _MOST_AMR_PAUSE_BYTES:
            return [], 0
        silence = av.AudioFrame.from_ndarray(np.zeros((1, codec.sample_rate // 50), np.float32), "fltp", "mono")
        silence.sample_rate = codec.sample_rate
        return [silence], packet.size

    def _packets(self) -> Iterator[Any]:
        """Yield the track's packets, and then None to flush the decoder. Count the bytes between all packets."""
        latest = None
        try:
            for packet in self.container.demux():
                if not packet.size:
                    continue
                if (position := packet.pos) is not None and position >= 0 and position != latest:
                    self.first_offset = position if self.first_offset is None else self.first_offset
                    self.skipped += max(position - self.offset, 0) if self.offset else 0
                    self.offset = latest = position
                self.offset += packet.size if self.offset else 0  # packets that are laced together share a position
                if self.format in ("matroska", "asf") and packet.pts is not None:
                    end = (packet.pts + (packet.duration or 0)) * float(packet.time_base)
                    self.latest_timestamp = max(self.latest_timestamp, end)
                if packet.stream.index == self.stream.index:
                    yield packet
        except av.FFmpegError:
            self.has_failed = True
        yield None

    def _until(self, frames: Iterator[Any], end: float) -> Iterator[Any]:
        """Yield the frames up to the time `end`, with the length of each gap to fill between them, and count losses."""
        expected, claimed = None, (self.container.duration or math.inf) / av.time_base
        for frame in frames:
            seconds, timestamp = frame.samples / frame.sample_rate, frame.time
            self.decoded_seconds += seconds
            if expected is None:  # only damage before the first frame makes its timestamp a gap
                lacks_start = (
                    self.format in ("matroska", "asf") and self.skipped > _MOST_FRAMING_BYTES and not self.time
                )
                expected = 0 if lacks_start else timestamp
            gap = 0 if timestamp is None or expected is None else timestamp - expected
            is_gap = gap > LEAST_GAP_SECONDS and (gap <= claimed or self.format not in _TIMED)  # else a bad timestamp
            # FLAC numbers its frames, so it has no pauses. MP4 and Ogg have no packets that go missing unseen.
            is_skipped = self.skipped > self._framing() and self.format not in ("mov", "ogg")
            lost = gap if (is_skipped and gap > LEAST_GAP_SECONDS / 4) or (self.format == "flac" and gap > 1e-3) else 0
            if self.undecoded:
                lost = gap if self.format in _TIMED and gap > 1e-3 else max(lost, self._seconds_in(self.undecoded))
            filled = gap if is_gap and self.format in _TIMED else 0
            # With no timestamps, a loss before the span would move the span.
            if lost and (self.time + filled >= self.start or self.format not in _TIMED + _INDEXED):
                self.losses.append((self.time, lost))
            if not (is_gap or lost):
                self.most_skipped = max(self.most_skipped, self.skipped)
            self.skipped = self.undecoded = 0
            if filled:
                yield min(filled, end - self.time)
            self.time += filled + seconds
            expected = None if expected is None else expected + gap + seconds
            yield frame
            if self.time >= end:
                return

    @staticmethod
    def _converted(frames: Iterator[Any], rate: int, layout: Any) -> Iterator[Floats]:
        """Convert frames to blocks of shape (n, channels), and each gap to silence."""

        def kind(frame: Any) -> Any:
            return frame if isinstance(frame, float) else (frame.sample_rate, frame.layout.name, frame.format.name)

        for key, run in groupby(frames, kind):
            if isinstance(key, float):
                for count in range(round(key * rate), 0, -BLOCK):
                    yield np.zeros((min(count, BLOCK), layout.nb_channels), np.float32)
                continue
            planar = av.AudioResampler(format="fltp", rate=rate, layout=layout, frame_size=1 << 16)
            for frame in chain(run, [None]):
                for converted in planar.resample(frame):
                    yield converted.to_ndarray().astype(np.float32, copy=False).T

    def _holds_tag(self, packet: Any) -> bool:
        """Return True if a packet has a tag, as joined files have between their frames, and find where it ends."""
        if not (match := _TAG.search(bytes(packet))):
            return False
        id3_bytes = sum(byte << 7 * place for place, byte in enumerate(reversed(match["id3"] or b"")))
        ape_bytes = int.from_bytes(match["ape"] or b"", "little")
        is_ape_header = match["ape"] and bytes(packet)[match.start() + 23 : match.start() + 24] >= b"\xa0"
        self.tag_end = (packet.pos or 0) + match.end() + id3_bytes + (ape_bytes + 16 if is_ape_header else 0)
        return True

    def _missing_seconds(self) -> float | None:
        """Return how far the audio ended before the length in the header, or None if that length is only a guess."""
        if self.format == "matroska" and self.container.duration and self.stream.duration is None:
            return self.container.duration / av.time_base - self.latest_timestamp
        if self.format == "asf" and self.stream.duration:  # written to a pipe, it is up to a second too long
            missing = float(self.stream.duration * self.stream.time_base) - self.latest_timestamp
            return missing if missing > 2 else 0
        if self.format in ("mov", "flac", "wv", "ape", "tta") and self.stream.duration:
            return float(self.stream.duration * self.stream.time_base) - self.time
        if self.format == "mp3" and self.first_offset and self.start <= 2 * _PRE_ROLL_SECONDS:
            # The frame before the first is a Xing header, if there is one, and may count the frames.
            self.file.seek(begin := max(self.first_offset - _MOST_MP3_FRAME_BYTES, 0))
            header = self.file.read(self.first_offset - begin)
            if match := re.search(rb"(?s)(?:Xing|Info)\0\0\0[\1\3\5\7\11\13\15\17](.{4})", header):
                codec = self.stream.codec_context
                missing = int.from_bytes(match[1]) * codec.frame_size / codec.sample_rate - self.time
                return missing if missing > -MOST_LOST_SECONDS else None
        return None

    def _seconds_in(self, count: int) -> float:
        """Estimate the duration of audio that this many bytes would hold."""
        return count * self.decoded_seconds / max(self.decoded_bytes, 1)

    def _framing(self) -> int:
        """Return the most bytes between two frames that the container itself can account for."""
        return _MOST_FRAMING_BYTES + 2 * self.most_skipped

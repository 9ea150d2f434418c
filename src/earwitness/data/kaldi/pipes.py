"""Interpret the commands in a `wav.scp`.

A command that only decodes a file is not run. The file is read directly instead.
"""

import re
import shlex
import shutil
from collections.abc import Callable
from itertools import groupby
from pathlib import Path

from earwitness.audio.pipeline import Pipeline
from earwitness.audio.source import Audio
from earwitness.runtime.errors import ListError

_SECONDS = r"(?:\d{1,9}(?:\.\d*)?)?"
_FULL_RATE = "(?:16000|16k|22050|32000|44100|48000)"  # a lower rate would remove part of the speech band

# Each program's arguments, with NUL after each. Any other option might alter the sound.
_FILE = "(?P<file>[^-\0][^\0]*) "
_SOX_OUTPUT = f"(?:(?:-t wav|-r {_FULL_RATE}|-b (?:16|24|32)|-b16|-e signed(?:-integer)?|-c 1) )*"
_DECODERS = {
    "cat": _FILE,
    "flac": f"(?:(?:-[cds]+|--(?:decode|stdout|silent|totally-silent)) )*{_FILE}(?:-[cds]+ )*",
    "sph2pipe": f"(?:(?:-f (?:wav|rif)|-p|-c (?P<channel>[12])|-t (?P<start>{_SECONDS}):(?P<end>{_SECONDS})) )*{_FILE}",
    "sox": f"(?:(?:-q|-V[0-9]|-t (?:wav|flac|sph|mp3|ogg|aiff)) )*{_FILE}{_SOX_OUTPUT}- (?:remix (?P<channel>[1-9]) )?",
    "ffmpeg": f"(?:(?:-nostdin|-hide_banner|-y|-(?:v|loglevel) \\w+) )*-i {_FILE}"
    f"(?:(?:-f wav|-vn|-(?:acodec|c:a) pcm_s16le|-ab 16|-ar {_FULL_RATE}|-ac 1) )*(?:-|pipe:1?) ",
}
_PATTERNS = {program: re.compile(pattern.replace(" ", "\0"), re.ASCII) for program, pattern in _DECODERS.items()}


def audio_from_command(command: str, locate: Callable[[str], Path], allow_commands: bool, where: str) -> Audio:
    """Return the audio that a command ending in `|` produces.

    A command that does more than decode a file needs `allow_commands`, and even then runs without a shell.
    """
    try:
        words = shlex.shlex(command, posix=True, punctuation_chars=True)
        words.whitespace_split, words.commenters = True, ""
        stages = tuple(tuple(stage) for is_pipe, stage in groupby(words, "|".__eq__) if not is_pipe)
    except ValueError as error:
        raise ListError(f"{where}: is not a well-formed command ({str(error).lower()})") from None
    if not stages or any(re.fullmatch(r"[();<>|&]+", word) or "`" in word for stage in stages for word in stage):
        raise ListError(f"{where}: needs a shell, which is never used; put the command in a script of its own")

    (program, *arguments), *later = stages
    pattern = _PATTERNS.get(Path(program).name)
    match = pattern.fullmatch("".join(f"{word}\0" for word in arguments)) if pattern and not later else None
    # Only sph2pipe itself reads mu-law shorten.
    if match and not (allow_commands and Path(program).name == "sph2pipe" and shutil.which(program)):
        start, end, channel = map(match.groupdict().get, ("start", "end", "channel"))
        times = (float(time) if time else None for time in (start, end))
        return Audio(locate(match["file"]), next(times), next(times), int(channel) if channel else None)
    if not allow_commands:
        raise ListError(f"{where}: would run {program}, and does more than decode a file; --allow-commands lets it")
    return Audio(Pipeline(stages))

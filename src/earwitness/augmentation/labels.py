"""The labels under which recordings, their augmentations and their spoofs are trained on."""

from earwitness.augmentation.corpus import speed_of
from earwitness.data.recording import Recording

_SEPARATOR = "\x1f"  # joins labels without being taken for part of one
ATTACK_MARK = 2 * _SEPARATOR


def voice_of(recording: Recording) -> str:
    """Return the speaker's label. The same speaker at another speed counts as another voice."""
    speed = speed_of(recording)
    return f"{recording.speaker}" if speed == 1 else f"{recording.speaker}{_SEPARATOR}{speed}"


def class_of(recording: Recording) -> str:
    """Return the class for LDA, PLDA and JFA. Each attack on a voice is a separate class."""
    return voice_of(recording) + ("" if recording.attack is None else f"{ATTACK_MARK}{recording.attack}")


def session_of(recording: Recording) -> str:
    """Return a session label that no other class shares. A file with no label is a session by itself."""
    unlabelled = recording.id if recording.audio.is_in_memory else str(recording.audio.source)
    return f"{class_of(recording)}/{recording.session or unlabelled}"


def is_original(recording: Recording) -> bool:
    """Return True if the recording is bona fide and has no augmentation."""
    return recording.attack is None and recording.audio.effect is None

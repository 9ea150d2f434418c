"""This module draws conditions: sequences of degradations, held as data so that many recordings can share one."""

from collections.abc import Callable, Collection, Iterable
from dataclasses import dataclass, replace
from typing import Self

import numpy as np

from earwitness.augmentation import acoustics, codecs, denoising, electronics
from earwitness.augmentation.channels import match_level
from earwitness.augmentation.degradation import Degradation, weighted
from earwitness.augmentation.library import SoundLibrary
from earwitness.runtime.arrays import Floats

# Each kind's weight in the draw, and the function that draws its parameters. The microphone and the telephone have
# chances of their own. "codec" stands for all the codecs, which are kinds too.
_FAMILIES: dict[str, tuple[float, Callable[[np.random.Generator, SoundLibrary], Degradation]]] = {
    "room": (3, acoustics.draw_room),
    "noise": (3, acoustics.draw_noise),
    "babble": (1.3, acoustics.draw_babble),
    "music": (1.2, acoustics.draw_music),
    "microphone": (0, acoustics.draw_microphone),
    "telephone": (0, electronics.draw_telephone),
    "low-pass": (2, electronics.draw_low_pass),
    "high-pass": (0.7, electronics.draw_high_pass),
    "resampling": (1.6, electronics.draw_resampling),
    "clipping": (1, electronics.draw_clipping),
    "gain-control": (0.7, electronics.draw_gain_control),
    "quantisation": (0.5, electronics.draw_quantisation),
    "hiss": (1, electronics.draw_hiss),
    "hum": (0.4, electronics.draw_hum),
    "denoising": (1.4, denoising.draw_denoising),
}
_CODEC, _CODEC_WEIGHT = "codec", 4
KINDS = (*_FAMILIES, *codecs.FAMILIES)

_ACOUSTIC = ("room", "noise", "babble", "music", "microphone")  # which come first, in this order
_MICROPHONE_CHANCE, _TELEPHONE_CHANCE, _LINE_CODEC_CHANCE, _DENOISED_NOISE_CHANCE = 0.4, 0.25, 0.6, 0.4
_COUNTS, _COUNTS_ON_A_LINE = {1: 0.45, 2: 0.4, 3: 0.15}, {0: 0.35, 1: 0.5, 2: 0.15}
_LEAST_SECONDS = 0.1


@dataclass(frozen=True)
class Condition:
    """A condition is everything that lies between a talker and a file, as a sequence of degradations.

    It is hashable and picklable, and its `repr` identifies it. Recordings that pass through one condition share the
    room, filters, codec and background, and differ only in where the background starts and in samples of hiss.
    """

    steps: tuple[Degradation, ...] = ()

    @classmethod
    def draw(
        cls, rng: np.random.Generator, library: SoundLibrary | None = None, kinds: Collection[str] = KINDS
    ) -> Self:
        """Draw a condition, which usually has one to three steps. A quarter of conditions are telephone lines.

        Args:
            rng: The source of every choice.
            library: The recorded sounds to use. With none, rooms, noise and music are simulated, with no babble.
            kinds: The kinds to draw from. Name one to test on it alone. If none can be drawn, there are no steps.

        Raises:
            ValueError: If one of the kinds is unknown.
        """
        library, allowed = library or SoundLibrary(), expand_kinds(kinds)
        if len(library.talkers) < 2:
            allowed -= {"babble"}
        chosen = _draw_kinds(rng, allowed)
        steps = [
            codecs.draw_codec(rng, allowed, "telephone" in chosen)
            if kind == _CODEC
            else _FAMILIES[kind][1](rng, library)
            for kind in chosen
        ]
        return cls(tuple(steps))

    @property
    def kinds(self) -> tuple[str, ...]:
        """Return the kind of each step, in order, such as `("room", "telephone", "gsm")`."""
        return tuple(step.kind for step in self.steps)

    def for_speaker(self, speaker: str | None) -> Self:
        """Return this condition with `speaker` removed from its babble, so that nobody talks over their own voice."""
        steps = list(self.steps)
        for at, step in enumerate(steps):
            if speaker and isinstance(step, acoustics.Background):
                steps[at] = replace(step, sounds=tuple(sound for sound in step.sounds if sound.speaker != speaker))
        return replace(self, steps=tuple(steps))

    def __call__(self, samples: Floats, rate: int, rng: np.random.Generator) -> Floats:
        """Return float32 samples degraded, with the same length, timing and level. Under 0.1 s is left as it is."""
        if len(samples) < _LEAST_SECONDS * rate:
            return samples
        degraded: Floats = samples - samples.mean()  # an offset would use up the range of a clipper or a codec
        for step in self.steps:
            degraded = step(degraded, rate, rng)
        return match_level(degraded, samples)


def expand_kinds(kinds: Iterable[str]) -> set[str]:
    """Return the kinds with "codec" replaced by every codec, and raise `ValueError` if one is unknown."""
    expanded = {name for kind in kinds for name in (codecs.FAMILIES if kind == _CODEC else [kind])}
    if unknown := sorted(expanded.difference(KINDS)):
        raise ValueError(f"{unknown[0]} is not one of {', '.join((*KINDS, _CODEC))}")
    return expanded


def _draw_kinds(rng: np.random.Generator, allowed: set[str]) -> list[str]:
    """Choose a condition's kinds: the acoustic ones in their physical order, and then the rest in a random order."""
    weights = {kind: weight for kind, (weight, _) in _FAMILIES.items() if weight and kind in allowed}
    has_codecs, chosen = not allowed.isdisjoint(codecs.FAMILIES), []
    if on_line := "telephone" in allowed and rng.random() < _TELEPHONE_CHANCE:
        chosen += ["telephone", _CODEC] if has_codecs and rng.random() < _LINE_CODEC_CHANCE else ["telephone"]
        weights = {kind: weight for kind, weight in weights.items() if kind not in ("low-pass", "high-pass")}
    elif has_codecs:
        weights[_CODEC] = _CODEC_WEIGHT
    for _ in range(min(weighted(rng, _COUNTS_ON_A_LINE if on_line else _COUNTS), len(weights))):
        chosen.append(kind := weighted(rng, weights))
        del weights[kind]
    if "denoising" in chosen and "noise" in weights and rng.random() < _DENOISED_NOISE_CHANCE:
        chosen.append("noise")
    if "microphone" in allowed and rng.random() < _MICROPHONE_CHANCE:
        chosen.append("microphone")
    chosen = chosen or [kind for kind in ("microphone", "telephone") if kind in allowed]
    electronic = [kind for kind in chosen if kind not in _ACOUSTIC]
    return [kind for kind in _ACOUSTIC if kind in chosen] + [electronic[at] for at in rng.permutation(len(electronic))]

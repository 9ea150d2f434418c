"""The time grid of the neural countermeasure, and the settings of its training."""

from typing import Annotated, Literal, Self

from pydantic import Field, model_validator

from earwitness.runtime.settings import LISTED, Settings

RATE = 16_000
STEP = 1280  # samples, so that the network gives a score every 80 ms
STEP_SECONDS = STEP / RATE
CHUNK_STEPS = 12  # about a second, which the network takes at a time
CHUNK = CHUNK_STEPS * STEP


class NetworkSettings(Settings):
    """How the neural countermeasure is trained: a recipe's `[network]` group."""

    width: int = Field(default=16, ge=4, le=128)
    start: str = ""
    updates: int = Field(default=16_000, ge=0, le=10_000_000)
    pairs: int = Field(default=8, ge=1, le=2048)
    learning_rate: float = Field(default=0.015, gt=0, le=1)
    degraded_share: float = Field(default=0.35, ge=0, le=1)
    coded: Annotated[tuple[str, ...], LISTED] = ()
    vocoders: Annotated[tuple[str, ...], LISTED] = ("*",)
    precision: Literal["auto", "bfloat16", "float32"] = "auto"

    @model_validator(mode="after")
    def _has_weights(self) -> Self:
        if not (self.updates or self.start):
            raise ValueError("network.updates=0 only calibrates, so it needs a network.start")
        return self

"""The groups of a recipe's settings that extractors read. The page on recipes explains each setting."""

from typing import Annotated, Literal, Self

from pydantic import Field, model_validator

from earwitness.audio.source import HIGHEST_RATE
from earwitness.features.front_end import FrontEnd
from earwitness.runtime.settings import LISTED, Settings

type Precision = Literal["float32", "int8"]


class UbmSettings(Settings):
    """The settings of a universal background model (UBM): a recipe's `[ubm]` group."""

    components: int = Field(default=512, ge=1, le=16_384)
    covariance: Literal["diagonal", "full"] = "diagonal"
    iterations: int = Field(default=10, ge=1, le=1000)
    frames: int = Field(default=1_000_000, ge=1000)
    pruning: float = Field(default=0.01, ge=0, lt=1)
    per_gender: bool = False
    relevance: float = Field(default=16, gt=0)


class ExtractorSettings(Settings):
    """The kind of extractor, and the settings of its subspaces: a recipe's `[extractor]` group."""

    kind: str = "ivector"
    rank: int = Field(default=200, ge=1, le=2048)
    iterations: int = Field(default=5, ge=1, le=1000)
    ridge: float = Field(default=2000, ge=0)
    leave_out: bool = True
    half_precision: bool = False
    session_rank: int = Field(default=0, ge=0, le=2048)
    spoof_rank: int = Field(default=0, ge=0, le=2048)

    @model_validator(mode="after")
    def _nested(self) -> Self:
        if self.spoof_rank and not self.session_rank:
            raise ValueError("spoof_rank is JFA's third subspace, so it needs a session_rank")
        return self

    @property
    def ranks(self) -> list[int]:
        """The rank of each subspace. I-vectors have one, and JFA has two or three."""
        return [rank for rank in (self.rank, self.spoof_rank, self.session_rank) if rank]


class EncoderSettings(Settings):
    """Where a neural encoder comes from and how it is called: a recipe's `[encoder]` group."""

    source: str = ""
    file: str = ""
    revision: str = ""
    sha256: str = Field(default="", pattern=r"^([0-9a-f]{64})?$")
    convention: Literal["auto", "wespeaker", "3d-speaker"] = "auto"
    sample_rate: int = Field(default=0, ge=0, le=HIGHEST_RATE)
    precision: Precision = "float32"
    seconds: float = Field(default=30, ge=1, le=600)
    pause_seconds: float = Field(default=1, ge=0, le=60)
    thread_safe: bool = False


class CropSettings(Settings):
    """The lengths of the crops and the joined segments that the back end trains on: a recipe's `[copies]` group."""

    seconds: Annotated[tuple[Annotated[float, Field(ge=0.1, le=3600)], ...], LISTED] = (1, 2, 5, 10)
    join_seconds: float = Field(default=60, ge=0)


class ExtractorRecipe(Settings):
    """The part of a subsystem's recipe that its extractor is given."""

    seed: int = Field(default=0, ge=0)
    features: FrontEnd = Field(default_factory=FrontEnd)
    ubm: UbmSettings = Field(default_factory=UbmSettings)
    extractor: ExtractorSettings = Field(default_factory=ExtractorSettings)
    encoder: EncoderSettings = Field(default_factory=EncoderSettings)

    @property
    def extractor_kind(self) -> str:
        """The registered name of the extractor. Giving an encoder's source selects that kind."""
        return "encoder" if self.encoder.source else self.extractor.kind

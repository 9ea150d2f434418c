"""Find the encoder that `setup` is given, so that its file can be kept beside the model."""

import os
from dataclasses import dataclass, field
from pathlib import Path

from earwitness.extractors.encoder_files import read_encoder
from earwitness.extractors.published import PUBLISHED
from earwitness.extractors.settings import EncoderSettings
from earwitness.model.encoders import open_encoders
from earwitness.model.recipe import load_recipe
from earwitness.runtime.errors import EarwitnessError, ModelError
from earwitness.runtime.files import PathLike


@dataclass(frozen=True)
class EncoderFile:
    """This is an encoder's ONNX file, which has been shown to run.

    Attributes:
        source: The name of a published encoder, or the user's file.
        name: The file name that a model looks for beside itself.
        content: The file's bytes.
    """

    source: str | Path
    name: str
    content: bytes = field(repr=False)

    def is_at(self, path: Path) -> bool:
        """Return True if `path` holds this encoder."""
        return path.is_file() and path.stat().st_size == len(self.content) and path.read_bytes() == self.content

    def check_room_beside(self, model: Path) -> None:
        """Raise `EarwitnessError` if the file's place beside `model` is taken. Another model may need what is there."""
        beside = model.with_name(self.name)
        if beside == model or (beside.exists() and not self.is_at(beside)):
            raise EarwitnessError(
                f"{beside}: the encoder is kept beside the model under this name, which another file has; "
                "write the model in another folder"
            )


def describe_download(encoder: PathLike) -> str | None:
    """Return a line with the credit and size of a published encoder, or None for a file."""
    if not (published := PUBLISHED.get(os.fspath(encoder))):
        return None
    size = f"{published.bytes / 1e6:,.0f} MB: {published.repository} on Hugging Face"
    return f"{published.description} ({published.credit}; {published.licence})\n    {size}"


def fetch_encoder(encoder: PathLike) -> EncoderFile:
    """Fetch a published encoder or read a file, and run it once, so that a fault shows before any long work."""
    source = name if (name := os.fspath(encoder)) in PUBLISHED else Path(encoder).expanduser().absolute()
    if isinstance(source, Path) and not source.is_file():
        raise ModelError(f"{encoder}: no such encoder file; give an ONNX file, or one of {', '.join(PUBLISHED)}")
    try:
        content, settings = read_encoder(EncoderSettings(source=str(source)))
    except ModelError as error:
        if isinstance(source, Path):
            raise
        raise ModelError(f"{error}. To set up with a copy of the file, give --encoder FILE.onnx") from error
    open_encoders(load_recipe("neural"), source)
    return EncoderFile(source, Path(settings.file or settings.source).name, content)

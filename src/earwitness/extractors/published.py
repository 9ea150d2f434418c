"""The published encoders that `encoder.source` may name, each pinned to one file at one commit."""

from dataclasses import dataclass


@dataclass(frozen=True)
class PublishedEncoder:
    """An ONNX encoder in a Hugging Face repository.

    Saved models hold its name and SHA-256, so a name must always stand for the same file.

    Attributes:
        description: What the network is, and what it was trained on.
        credit: Who made it.
        licence: The SPDX identifier of the weights' licence.
        repository: The Hugging Face repository.
        file: The file's name there.
        revision: A commit of the repository that has the file.
        sha256: The file's SHA-256.
        bytes: The file's size.
        mirror: The publisher's other address for the same file, if there is one.
    """

    description: str
    credit: str
    licence: str
    repository: str
    file: str
    revision: str
    sha256: str
    bytes: int
    mirror: str = ""


_CAMPPLUS_FILE = "3dspeaker_speech_campplus_sv_zh_en_16k-common_advanced.onnx"
_SHERPA_RELEASE = "https://github.com/k2-fsa/sherpa-onnx/releases/download/speaker-recongition-models"  # so spelt

PUBLISHED: dict[str, PublishedEncoder] = {
    "campplus": PublishedEncoder(
        description="3D-Speaker's CAM++, trained on Chinese and English",
        credit="the 3D-Speaker project, exported to ONNX by the sherpa-onnx project",
        licence="Apache-2.0",
        repository="csukuangfj/speaker-embedding-models",
        file=_CAMPPLUS_FILE,
        revision="0743f301363dec56491a490f6d6cbc9d67f9a3bf",
        sha256="aa3cfc16963a10586a9393f5035d6d6b57e98d358b347f80c2a30bf4f00ceba2",
        bytes=28_281_164,
        mirror=f"{_SHERPA_RELEASE}/{_CAMPPLUS_FILE}",
    ),
    "resnet34": PublishedEncoder(
        description="WeSpeaker's ResNet-34 with large-margin fine-tuning, trained on VoxCeleb2",
        credit="the WeSpeaker project",
        licence="CC-BY-4.0",
        repository="Wespeaker/wespeaker-voxceleb-resnet34-LM",
        file="voxceleb_resnet34_LM.onnx",
        revision="f0c48c298fd835726c27956a5d617bad7115627e",
        sha256="7bb2f06e9df17cdf1ef14ee8a15ab08ed28e8d0ef5054ee135741560df2ec068",
        bytes=26_530_309,
    ),
}

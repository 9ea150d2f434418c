"""Speaker verification that knows when it has heard too little, and when a voice is faked.

    import earwitness as ew

    print(ew.load().compare("a.wav", "b.m4a"))

    system = ew.train("corpus/")
    print(ew.evaluate(system.score("eval.tsv", trials="trials.txt", enroll="enroll.txt")))

Each name below is imported when first used, so that a command loads only the libraries it needs.
"""

from importlib import import_module
from typing import TYPE_CHECKING

__version__ = "0.1.0"

if TYPE_CHECKING:
    from earwitness.audio.source import Audio as Audio
    from earwitness.data.corpus import read_corpus as read_corpus
    from earwitness.data.embeddings import Embeddings as Embeddings
    from earwitness.data.embeddings import read_embeddings as read_embeddings
    from earwitness.data.recording import Recording as Recording
    from earwitness.data.scores import Scores as Scores
    from earwitness.data.scores import read_scores as read_scores
    from earwitness.data.trials import read_trials as read_trials
    from earwitness.evaluation.comparison import Comparison as Comparison
    from earwitness.evaluation.comparison import compare_scores as compare_scores
    from earwitness.evaluation.metrics import Costs as Costs
    from earwitness.evaluation.metrics import Roc as Roc
    from earwitness.evaluation.report import write_report as write_report
    from earwitness.evaluation.summary import Evaluation as Evaluation
    from earwitness.evaluation.summary import evaluate as evaluate
    from earwitness.evaluation.survey import Survey as Survey
    from earwitness.evaluation.survey import check as check
    from earwitness.evaluation.tandem import SpoofCosts as SpoofCosts
    from earwitness.features.export import write_features as write_features
    from earwitness.features.front_end import FrontEnd as FrontEnd
    from earwitness.inference.verdicts import Verdict as Verdict
    from earwitness.model.recipe import Recipe as Recipe
    from earwitness.model.recipe import load_recipe as load_recipe
    from earwitness.runtime.errors import EarwitnessError as EarwitnessError
    from earwitness.spoofing.fusion import Fusion as Fusion
    from earwitness.spoofing.fusion import train_fusion as train_fusion
    from earwitness.studies.demo import run_demo as run_demo
    from earwitness.studies.protocol import Protocol as Protocol
    from earwitness.studies.results import Study as Study
    from earwitness.studies.spoofing import study_spoofing as study_spoofing
    from earwitness.studies.spoofing_results import SpoofingStudy as SpoofingStudy
    from earwitness.studies.uncertainty import study_duration as study_duration
    from earwitness.studies.uncertainty import study_noise as study_noise
    from earwitness.system.system import System as System
    from earwitness.system.system import load as load
    from earwitness.system.training import import_plda as import_plda
    from earwitness.system.training import train as train
    from earwitness.voiceprints.voiceprints import Identification as Identification
    from earwitness.voiceprints.voiceprints import Voiceprints as Voiceprints

_HOMES = {
    "Audio": "audio.source",
    "Comparison": "evaluation.comparison",
    "Costs": "evaluation.metrics",
    "EarwitnessError": "runtime.errors",
    "Embeddings": "data.embeddings",
    "Evaluation": "evaluation.summary",
    "FrontEnd": "features.front_end",
    "Fusion": "spoofing.fusion",
    "Identification": "voiceprints.voiceprints",
    "Protocol": "studies.protocol",
    "Recipe": "model.recipe",
    "Recording": "data.recording",
    "Roc": "evaluation.metrics",
    "Scores": "data.scores",
    "SpoofCosts": "evaluation.tandem",
    "SpoofingStudy": "studies.spoofing_results",
    "Study": "studies.results",
    "Survey": "evaluation.survey",
    "System": "system.system",
    "Verdict": "inference.verdicts",
    "Voiceprints": "voiceprints.voiceprints",
    "check": "evaluation.survey",
    "compare_scores": "evaluation.comparison",
    "evaluate": "evaluation.summary",
    "import_plda": "system.training",
    "load": "system.system",
    "load_recipe": "model.recipe",
    "read_corpus": "data.corpus",
    "read_embeddings": "data.embeddings",
    "read_scores": "data.scores",
    "read_trials": "data.trials",
    "run_demo": "studies.demo",
    "study_duration": "studies.uncertainty",
    "study_noise": "studies.uncertainty",
    "study_spoofing": "studies.spoofing",
    "train": "system.training",
    "train_fusion": "spoofing.fusion",
    "write_features": "features.export",
    "write_report": "evaluation.report",
}
__all__ = list(_HOMES)


def __getattr__(name: str) -> object:
    if name not in _HOMES:
        raise AttributeError(f"module 'earwitness' has no attribute {name!r}")
    return getattr(import_module(f"earwitness.{_HOMES[name]}"), name)


def __dir__() -> list[str]:
    return [*__all__, "__version__"]

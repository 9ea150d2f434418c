"""Measure a verifier or a spoof detector under attack, both pooled and for each attack."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np
import polars as pl

from earwitness.data.scores import Scores
from earwitness.evaluation.metrics import EerConvention, Roc
from earwitness.evaluation.tandem import SpoofCosts, min_adcf, min_tdcf
from earwitness.runtime.arrays import Floats
from earwitness.runtime.errors import ListError

type Figures = dict[str, float]

MAX_ATTACKS = 1000
_LABELS = {
    "spoofs": "Spoofs",
    "eer": "EER",
    "sasv_eer": "SASV-EER",
    "sv_eer": "SV-EER",
    "spoof_eer": "Spoof EER",
    "min_adcf": "min a-DCF",
    "cm_min_dcf": "minDCF",
    "cm_act_dcf": "actDCF",
    "cllr": "Cllr",
    "min_cllr": "minCllr",
    "min_tdcf_2019": "t-DCF 2019",
    "min_tdcf_2021": "t-DCF 2021",
}


@dataclass(frozen=True)
class UnderAttack:
    """This class holds the metrics that involve spoofed trials.

    Attributes:
        pooled: Each metric over all the spoofs together.
        attacks: The same metrics for each attack. It is empty if the key does not name attacks.
        method: A statement of the EER convention, the priors and the costs.
    """

    pooled: Figures
    attacks: dict[str, Figures]
    method: str

    @property
    def mean(self) -> Figures:
        """Return each metric's mean over the attacks."""
        rows = list(self.attacks.values()) or [self.pooled]
        return {name: float(np.mean([row[name] for row in rows])) for name in self.pooled if name != "spoofs"}

    def as_dict(self) -> dict[str, Any]:
        """Return the metrics in a form that can be written as JSON.

        An undefined metric is None. An example is the t-DCF of an attack that never passes the verifier.
        """

        def plain(figures: Figures) -> dict[str, float | None]:
            return {name: None if np.isnan(value) else value for name, value in figures.items()}

        attacks = {name: plain(figures) for name, figures in self.attacks.items()}
        return plain(self.pooled) | ({"attacks": attacks, "attack_mean": plain(self.mean)} if attacks else {})

    def rows(self) -> list[list[str]]:
        """Return a table of formatted cells, with a header row and a row for each attack."""

        def cell(name: str, value: float) -> str:
            form = "," if name == "spoofs" else ".2%" if "eer" in name else ".4f"
            return "" if np.isnan(value) else format(value, form)

        named = [*self.attacks.items(), *([("Mean", self.mean)] if self.attacks else []), ("Pooled", self.pooled)]
        body = ([label, *(cell(name, row.get(name, np.nan)) for name in self.pooled)] for label, row in named)
        return [["Attack", *(_LABELS[name] for name in self.pooled)], *body]


def verifier_under_attack(scores: Scores, roc: Roc | None, costs: SpoofCosts, eer: EerConvention) -> UnderAttack:
    """Compute a verifier's SASV-EER, SV-EER, spoof EER and min a-DCF.

    `roc` is the curve of targets against non-targets. If there are no non-targets, it is None, and only the spoof
    EER is computed.
    """
    targets = np.sort(scores_with_key(scores, "target"))

    def figures(spoofs: Floats, _: str | None) -> Figures:
        against_spoofs = Roc(targets, spoofs)
        if roc is None:
            return {"spoof_eer": against_spoofs.eer(eer)}
        return {
            "sasv_eer": Roc(targets, np.concatenate([roc.nontargets, spoofs])).eer(eer),
            "sv_eer": roc.eer(eer),
            "spoof_eer": against_spoofs.eer(eer),
            "min_adcf": min_adcf(targets, roc.nontargets, against_spoofs.nontargets, costs),
        }

    return _by_attack(scores, figures, f"EERs are {eer}. a-DCF has {_describe_costs(costs)}.")


def detector_under_attack(
    scores: Scores, verifier: Scores | None, costs: SpoofCosts, eer: EerConvention
) -> UnderAttack:
    """Compute a spoof detector's EER, minDCF, actDCF, Cllr and minCllr.

    Given `verifier`, the labelled scores of the system that the detector protects, this also computes t-DCF.
    """
    bona_fide = scores_with_key(scores, "bonafide")
    if verifier and not {"target", "nontarget", "spoof"} <= set(verifier.table["key"].unique()):
        raise ListError(f"{verifier.origin}: t-DCF needs the verifier's target, nontarget and spoof trials")
    verifier_roc = (
        Roc(scores_with_key(verifier, "target"), scores_with_key(verifier, "nontarget")) if verifier else None
    )

    def figures(spoofs: Floats, attack: str | None) -> Figures:
        roc = Roc(bona_fide, spoofs)
        detection = {
            "eer": roc.eer(eer),
            "cm_min_dcf": roc.min_dcf(costs.detector),
            "cm_act_dcf": roc.act_dcf(costs.detector),
            "cllr": roc.cllr(),
            "min_cllr": roc.min_cllr(),
        }
        if not (verifier and verifier_roc):
            return detection
        verifier_spoofs = scores_with_key(verifier, "spoof", attack)
        tandem = min_tdcf(roc, verifier_roc, verifier_spoofs, costs) if len(verifier_spoofs) else (np.nan, np.nan)
        return detection | dict(zip(("min_tdcf_2019", "min_tdcf_2021"), tandem, strict=True))

    method = f"EERs are {eer}. The costs are ASVspoof 5's minDCF and actDCF, with {_describe_costs(costs)}."
    return _by_attack(scores, figures, method)


def scores_with_key(scores: Scores, key: str, attack: str | None = None) -> Floats:
    """Select the scores that have this key and, if the table names attacks, this attack."""
    table = scores.table
    chosen = table["key"] == key
    if attack is not None and "attack" in table.columns:
        chosen &= table["attack"] == attack
    return table["score"].filter(chosen).to_numpy()


def attack_names(names: pl.Series) -> list[str]:
    """Return the distinct attack names in natural order, with S2 before S10."""
    name = pl.col("name")
    table = names.drop_nulls().unique().to_frame("name")
    return table.sort(name.str.replace(r"\d+$", ""), name.str.len_chars(), name)["name"].to_list()


def _by_attack(scores: Scores, figures: Callable[[Floats, str | None], Figures], method: str) -> UnderAttack:
    """Apply `figures` to the scores of all the spoofs, and then to those of each attack."""
    names = attack_names(scores.table["attack"]) if "attack" in scores.table.columns else []
    if len(names) > MAX_ATTACKS:
        raise ListError(f"{scores.origin}: names {len(names):,} attacks; the limit is {MAX_ATTACKS:,}")

    def row(attack: str | None) -> Figures:
        spoofs = scores_with_key(scores, "spoof", attack)
        return {"spoofs": len(spoofs)} | figures(spoofs, attack)

    return UnderAttack(row(None), {name: row(name) for name in names}, method)


def _describe_costs(costs: SpoofCosts) -> str:
    return (
        f"priors of {costs.target:g}, {costs.nontarget:g} and {costs.spoof:g} for a target, a non-target and a spoof, "
        f"and costs of {costs.miss:g}, {costs.false_alarm:g} and {costs.spoof_alarm:g}"
    )

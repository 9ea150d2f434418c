"""Turn stored voiceprints into a gallery for a model, which need not be the model that enrolled them."""

from typing import NamedTuple

import numpy as np

from earwitness.data.embeddings import Embeddings
from earwitness.inference.gallery import Gallery
from earwitness.inference.preparation import prepare
from earwitness.model.model import Model
from earwitness.runtime.arrays import Floats, Integers
from earwitness.runtime.errors import StoreError
from earwitness.voiceprints.rows import speakers_of, table_of
from earwitness.voiceprints.store import Transaction


class Enrolments(NamedTuple):
    """These are M stored voiceprints. Row i of the `table` belongs to `names[model_index[i]]`."""

    names: list[str]
    table: Embeddings
    model_index: Integers
    moments: Floats

    def gallery(self, model: Model) -> Gallery:
        """Enrol the speakers. Any `moments` (M, S, 2) that another model stored are NaN, and are computed again."""
        if (is_stale := np.isnan(self.moments[:, 0, 0])).all():
            return gallery_of(model, self.table, self.model_index)
        if is_stale.any():
            rows = np.flatnonzero(is_stale[self.model_index])
            among_stale = np.unique(self.model_index[rows], return_inverse=True)[1]
            self.moments[is_stale] = gallery_of(model, self.table.take(rows), among_stale).moments
        return gallery_of(model, self.table, self.model_index, self.moments)


def read_enrolments(store: Transaction, model: Model, name: str | None = None) -> Enrolments:
    """Read one speaker's voiceprint or everyone's, or raise `StoreError` if there is none."""
    if not (rows := store.read(name, model.recipe.scoring.needs_posteriors, hashes=False)):
        raise StoreError(f"{store.path}: nobody is enrolled" + (f" as {name}" if name else ""))
    names, model_index = speakers_of(rows)
    return Enrolments(names, table_of(rows, str(store.path)), model_index, store.moments(names, model))


def for_storage(model: Model, table: Embeddings) -> Embeddings:
    """Keep only the arrays that scoring needs, including those that a recalibrated model may come to need."""
    arrays, kept = dict(table.arrays), ["seconds", "fit", "narrow", "genuine", "hashes"]
    if "covariances" in arrays:
        arrays.setdefault("variances", arrays["covariances"].diagonal(axis1=1, axis2=2))
    kept += ["counts" if any(extractor.uncertainty_size for extractor in model.extractors) else "variances"]
    return Embeddings(table.ids, table.vectors, **{name: arrays[name] for name in kept if name in arrays})


def gallery_of(model: Model, table: Embeddings, model_index: Integers, moments: Floats | None = None) -> Gallery:
    """Enrol each row for the speaker `model_index` gives it, scoring the cohort unless `moments` are given."""
    needs_posteriors = model.recipe.scoring.needs_posteriors
    embeddings = prepare(model, table, spoof_check=True, needs_posteriors=needs_posteriors, is_enrolled=True)
    return Gallery.of(model, embeddings, np.arange(len(table)), model_index, moments=moments)

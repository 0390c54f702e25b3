"""Edits of what a model says about itself."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, field

from onnxpass import Context, Contract, Edit, Model, UsageError
from onnxpass_passes.common.lookup import select


@dataclass(frozen=True)
class SetMetadata(Edit):
    """Set the producer, the doc string and entries of the metadata. The rest stays."""

    keeps_types = True

    entries: Mapping[str, str] = field(default_factory=dict)
    """Entries to add or overwrite."""
    remove: tuple[str, ...] = ()
    """Keys of entries to remove."""
    producer: str | None = None
    """The producer's name."""
    producer_version: str | None = None
    """The producer's version."""
    doc_string: str | None = None
    """The model's description."""
    model_version: int | None = None
    """The model's own version number."""

    def apply(self, model: Model, context: Context) -> Contract:
        removed = set(select(self.remove, model.metadata, "metadata key"))
        if not -(2**63) <= (self.model_version or 0) < 2**63:
            raise UsageError("model_version has to fit in 64 bits")
        kept = {key: text for key, text in model.metadata.items() if key not in removed}
        model.metadata = {**kept, **self.entries}
        fields = {
            "producer_name": self.producer,
            "producer_version": self.producer_version,
            "doc_string": self.doc_string,
            "model_version": self.model_version,
        }
        for name, value in fields.items():
            if value is not None:
                setattr(model, name, value)
        return Contract()

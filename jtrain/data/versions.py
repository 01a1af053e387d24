"""The rules that a run reads its data by. A stored run keeps those that it began with."""

import dataclasses


@dataclasses.dataclass(frozen=True)
class DataVersions:
    """The defaults are those of a new run. docs/runs.md says what each version does."""

    holdout: int = 3
    """How held-out rows are chosen. A warm start inherits this, so as not to be validated on rows that it has seen."""
    reading: int = 3
    """How files become pixels and labels, and which rows are bad. Only the run itself and its exports keep this."""

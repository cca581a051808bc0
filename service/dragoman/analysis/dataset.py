"""The test set of an analysis: sources, optional references, and their line numbers."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from importlib.resources import files
from typing import Annotated, Self

import numpy as np
from pydantic import Field

# A result's field for a sentence's 1-based line number in its file.
LineNumber = Annotated[int, Field(serialization_alias="line")]


@dataclass(frozen=True)
class AnalysisDataset:
    """Line-aligned sources and references.

    Attributes:
        line_numbers: The 1-based line number of each source in its file.
        references: [reference sets][sentences]. Empty if there are no references.
        file_line_count: The number of lines in the source file, including blank ones.
    """

    sources: list[str]
    line_numbers: list[int]
    references: list[list[str]] = field(default_factory=list)
    file_line_count: int = 0

    @classmethod
    def from_texts(cls, sources: Sequence[str], references: Sequence[str] = ()) -> Self:
        return cls(
            sources=list(sources),
            line_numbers=list(range(1, len(sources) + 1)),
            references=[list(references)] if references else [],
        )

    @classmethod
    def load_demo(cls) -> Self:
        """Load the 20 built-in English sentences, which are sorted by length."""
        text = (files(__package__) / "demonstration.txt").read_text("utf-8")
        return cls.from_texts(text.splitlines())

    def __len__(self) -> int:
        return len(self.sources)

    def get_first_reference(self, index: int) -> str | None:
        return self.references[0][index] if self.references else None

    def select_subset(self, indices: Sequence[int]) -> AnalysisDataset:
        return AnalysisDataset(
            sources=gather_items(self.sources, indices),
            line_numbers=gather_items(self.line_numbers, indices),
            references=[gather_items(reference_set, indices) for reference_set in self.references],
        )

    def sample_indices(self, max_count: int) -> list[int]:
        """Return the indices of at most `max_count` evenly spaced sources that are not blank."""
        indices = [index for index, source in enumerate(self.sources) if source.strip()]
        sample_count = min(max_count, len(indices))
        offsets = np.linspace(0, len(indices), sample_count, endpoint=False, dtype=int)
        return gather_items(indices, offsets.tolist())


def gather_items[Item](items: Sequence[Item], indices: Iterable[int]) -> list[Item]:
    return [items[index] for index in indices]

"""How a run's probabilities become its masks: chosen on validation, and stored with its weights."""

import dataclasses
from collections.abc import Sequence


@dataclasses.dataclass(frozen=True)
class Cleanup:
    """The defaults give the plain labels."""

    threshold: float = 0.5  # that the likeliest class must exceed, against the background alone
    smallest: tuple[int, ...] = ()  # for each class from 1, the working pixels a component needs
    single: tuple[int, ...] = ()  # the classes that keep only their largest component

    def removals(self, class_names: Sequence[str]) -> list[str]:
        """In words."""
        small = [
            f"drop components of {name} below {size} working pixels"
            for name, size in zip(class_names[1:], self.smallest, strict=False)
            if size
        ]
        return small + [f"keep the largest component of {class_names[c]}" for c in self.single]

"""What a user can set about a task."""

from dataclasses import dataclass
from numbers import Real

from vispipe.backends.limits import whole_number
from vispipe.base.errors import ConfigError, quoted


@dataclass(kw_only=True)
class Options:
    """`top_k` is how many classes an image gets, and `threshold` the score that a box must pass.

    With `class_numbers`, the output "classes" has the number of each of "labels". With
    `cuda_graphs`, a model on a GPU is replayed where that is quicker, and cannot be pickled.
    """

    top_k: int = 5
    threshold: float = 0.5
    class_numbers: bool = False
    cuda_graphs: bool = False

    def __post_init__(self) -> None:
        self.top_k = whole_number("top_k", self.top_k)
        if not (isinstance(self.threshold, Real) and 0 <= float(self.threshold) <= 1):
            raise ConfigError(f"threshold must be from 0 to 1, not {quoted(self.threshold)}")
        self.threshold = float(self.threshold)

"""What a pipeline from `load` was made of, for code that is handed only the pipeline."""

from typing import NamedTuple
from weakref import WeakKeyDictionary

from vispipe.models.tasks.options import Options
from vispipe.pipeline import Pipeline


class Origin(NamedTuple):
    name: str
    task: str | None  # None if the outputs are a graph's or a function's own
    options: Options
    problem_type: str | None = None  # of a classifier of transformers
    class_count: int = 0  # if it is known


ORIGINS: WeakKeyDictionary[Pipeline, Origin] = WeakKeyDictionary()

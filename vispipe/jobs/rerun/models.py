"""Says why a job cannot go on with another model, or with none."""

from vispipe.jobs.storage.layout import StoredModel


def other_command(earlier: StoredModel | None, has_model: bool) -> str | None:
    if has_model == (earlier is not None):
        return None
    return f"it is a job of `vispipe {'infer' if earlier else 'run'}`"


def difference(earlier: StoredModel | None, model: StoredModel | None) -> str | None:
    """Return how a job's model differs from this run's. Its name and its path do not count."""
    if earlier is None or model is None:
        return other_command(earlier, model is not None)
    options = {
        "--task": (earlier.task, model.task),
        "--dtype": (earlier.dtype, model.dtype),
        "--threshold": (earlier.threshold, model.threshold),
        "--label": (earlier.label, model.label),
    }
    for option, (old, new) in options.items():
        if old != new:
            return f"it had {_given(option, old)}, and this run has {_given(option, new)}"
    if earlier.fingerprint != model.fingerprint:
        return f"it was begun with a different model: {earlier.name} had other weights or code"
    return None


def _given(option: str, value: object) -> str:
    return f"no {option}" if value is None else f"{option} {value}"

"""How each of a job's workers gets its Pipeline: from a config, or by opening a model."""

from typing import Any, NamedTuple, Protocol

from vispipe.base.errors import ConfigError
from vispipe.config.model import Config
from vispipe.jobs.fingerprint import fingerprint
from vispipe.models.spec import ModelSpec, open_model
from vispipe.pipeline import Pipeline


class PipelineSource(Protocol):
    """It pickles, and gives the same pipeline on every machine, or else raises `vispipe.Error`."""

    def open(self, device: str, **limits: Any) -> Pipeline: ...


class FromConfig(NamedTuple):
    config: Config

    def open(self, device: str, **limits: Any) -> Pipeline:
        return Pipeline(self.config, device, **limits)


class FromModel(NamedTuple):
    """A model that the job's first process has opened, with the fingerprints that it had there."""

    spec: ModelSpec
    model_fingerprint: str
    config_fingerprint: str

    def open(self, device: str, **limits: Any) -> Pipeline:
        model = open_model(self.spec, device, **limits)
        if model.fingerprint != self.model_fingerprint:
            difference = "other weights or code"
        elif fingerprint(model.config) != self.config_fingerprint:
            difference = "other preprocessing"
        else:
            return model.pipeline
        model.pipeline.close()
        raise ConfigError(
            f"a worker finds {difference} for {self.spec.model}; every node needs the same "
            "files and libraries, and a function must not draw its weights at random"
        )

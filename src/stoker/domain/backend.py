"""What a front may ask of whatever serves its models: the engine, or a Ray cluster."""

import asyncio
from typing import TYPE_CHECKING, Protocol

from stoker.domain.limits import SizeLimits
from stoker.domain.status import Health, ModelStatus

if TYPE_CHECKING:
    from stoker.config.settings import Settings


class Backend(Protocol):
    """All that request reading and the routes for health and metadata need, so that every front can share them.

    A name or version that is not served raises ModelNotFound or VersionNotFound. No version means the default one.
    """

    settings: "Settings"
    limits: SizeLimits
    started: asyncio.Event  # set once the models named at start are known

    def health(self) -> Health: ...

    def model_health(self, name: str, version: str | None = None) -> Health: ...

    def is_past_retry_time(self) -> bool:
        """Whether a model has failed for so long that even a legacy /ping says so."""

    def startup_models(self) -> list[str]:
        """The names that a request may mean when it names no model."""

    def names_of_hub_model(self, hub_id: str) -> list[str]:
        """The names whose default version is this model of the Hugging Face Hub."""

    def describe(self, name: str, version: str | None = None) -> ModelStatus: ...

    def describe_versions(self, name: str) -> list[ModelStatus]: ...

    def describe_all(self) -> list[ModelStatus]:
        """Every version of every model, by name."""

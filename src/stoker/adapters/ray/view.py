"""A Ray cluster as a backend."""

import asyncio
from collections.abc import Mapping, Sequence

from stoker.adapters.ray.plan import Planned
from stoker.adapters.ray.replica_table import DeploymentState
from stoker.config.settings import Settings
from stoker.domain.backend import Backend
from stoker.domain.errors import ModelNotFound, VersionNotFound
from stoker.domain.limits import SizeLimits
from stoker.domain.status import Health, ModelState, ModelStatus

_HEALTH = {ModelState.READY: Health.READY, ModelState.IDLE: Health.READY, ModelState.FAILED: Health.FAILED}


class ClusterView(Backend):
    """Answers from the plan, and from what the coordinator last said of each deployment."""

    def __init__(self, plan: Sequence[Planned], settings: Settings) -> None:
        self.plan, self.settings = plan, settings
        self.states: Mapping[str, DeploymentState] = {}  # by deployment
        self.limits = SizeLimits(settings.max_request_size, settings.max_response_size)
        for name in self.startup_models():
            self.limits.note(name, ((each.version, each.is_default, each.tuning) for each in self._versions(name)))
        self.started = asyncio.Event()
        self.started.set()

    def find(self, name: str, version: str | None = None) -> Planned:
        for planned in self._versions(name):
            if planned.version == version or (version is None and planned.is_default):
                return planned
        raise VersionNotFound(name, version or "")

    def state_of(self, planned: Planned) -> DeploymentState:
        return self.states.get(planned.deployment) or DeploymentState(ModelState.LOADING)

    def health(self) -> Health:
        each = {self.model_health(planned.name, planned.version) for planned in self.plan}
        return next((worst for worst in (Health.FAILED, Health.LOADING) if worst in each), Health.READY)

    def is_past_retry_time(self) -> bool:
        return self.health() is Health.FAILED

    def model_health(self, name: str, version: str | None = None) -> Health:
        return _HEALTH.get(self.describe(name, version).state, Health.LOADING)

    def startup_models(self) -> list[str]:
        return [planned.name for planned in self.plan if planned.is_default]

    def names_of_hub_model(self, hub_id: str) -> list[str]:
        return [planned.name for planned in self.plan if planned.is_default and planned.hub_id == hub_id]

    def describe(self, name: str, version: str | None = None) -> ModelStatus:
        planned = self.find(name, version)
        deployment = self.state_of(planned)
        return planned.status(deployment.state, deployment.schema)

    def describe_versions(self, name: str) -> list[ModelStatus]:
        return [self.describe(name, planned.version) for planned in self._versions(name)]

    def describe_all(self) -> list[ModelStatus]:
        return [model for name in sorted(self.startup_models()) for model in self.describe_versions(name)]

    def _versions(self, name: str) -> list[Planned]:
        if not (versions := [planned for planned in self.plan if planned.name == name]):
            raise ModelNotFound(name)
        return versions

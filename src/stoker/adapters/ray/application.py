"""From a store to a Serve application."""

import contextlib
import uuid
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import msgspec
import ray
from ray import serve

from stoker.adapters.ray import archive_transfer
from stoker.adapters.ray.coordinator import ON_THE_HEAD, open_coordinator
from stoker.adapters.ray.gateway import Gateway
from stoker.adapters.ray.plan import GATEWAY, Planned, plan_model
from stoker.adapters.ray.replica import Replica
from stoker.adapters.tokens import Keys
from stoker.config.load import load_settings
from stoker.config.settings import TOKEN_VARIABLES, Profile, Settings
from stoker.domain.errors import AlreadyRegistered, ConfigError
from stoker.store.models import ModelStore
from stoker.store.scratch import Scratch
from stoker.store.targets import expand_target

Packed = Sequence[tuple[Planned, Path]]

# Serve guards against code that blocks with two more threads, at a cost to every request. Ours does not block.
_THREADS = ("RAY_SERVE_RUN_USER_CODE_IN_SEPARATE_THREAD", "RAY_SERVE_RUN_ROUTER_IN_SEPARATE_LOOP")
_ONE_LOOP: dict[str, Any] = {"runtime_env": {"env_vars": dict.fromkeys(_THREADS, "0")}}


@dataclass(frozen=True)
class _Arguments:
    store: str | list[str]
    replicas: int | None = None
    config: str | None = None
    settings: dict[str, str | int | float | bool] = field(default_factory=dict)


def build(args: Mapping[str, Any]) -> Any:
    """The application builder for `serve deploy` and a RayService. docs/ray.md lists its arguments."""
    if unknown := args.keys() - _Arguments.__dataclass_fields__.keys():
        raise ConfigError(f"There is no argument {min(unknown)!r}.", "There are store, replicas, config and settings.")
    try:
        given = msgspec.convert(args, _Arguments, strict=False)
    except msgspec.ValidationError as error:
        raise ConfigError(f"The application's args are wrong: {error}.") from None
    if given.replicas is not None and given.replicas < 1:
        raise ConfigError("The argument replicas must be 1 or more.")
    if not ray.is_initialized():
        return application(*_read_and_deposit(given))
    # Ray may run a builder on any node, and only the head need have the store.
    task: Any = ray.remote(_read_and_deposit)
    return application(*ray.get(task.options(**ON_THE_HEAD, max_retries=0).remote(given)))


def _read_and_deposit(given: _Arguments) -> tuple[list[Planned], Settings]:
    flags = {key: str(each).lower() if isinstance(each, bool) else str(each) for key, each in given.settings.items()}
    settings = load_settings(Profile.STOKER, file=Path(given.config) if given.config else None, flags=flags)
    targets = [given.store] if isinstance(given.store, str) else given.store
    with packed_models(targets, settings, given.replicas) as packed:
        return deposit(packed, settings), settings


@contextlib.contextmanager
def packed_models(targets: Sequence[str], settings: Settings, replicas: int | None) -> Iterator[Packed]:
    """Needs no cluster. One bad archive refuses them all, which leaves whatever is being served as it is."""
    if not targets:
        raise ConfigError("Nothing to serve.", "Name a store, an archive or a model folder.")
    with contextlib.closing(Scratch.create()) as scratch:
        _check_keys(settings, scratch.path)
        store = ModelStore(
            None,
            scratch,
            allowed_urls=settings.allowed_urls,
            max_unpacked_size=settings.max_unpacked_size,
            default_handler=settings.default_service_handler,
        )
        packed: list[tuple[Planned, Path]] = []
        for registration in (each for target in targets for each in expand_target(target)):
            package = store.open(registration, remote_code=settings.trust_remote_code)
            versions = [planned.version for planned, _ in packed if planned.name == package.name]
            if package.version in versions:
                raise AlreadyRegistered(package.name, package.version)
            planned = plan_model(package, registration, settings, uuid.uuid4().hex, not versions, replicas)
            _deployment(planned)
            packed.append(
                (planned, archive_transfer.as_one_file(package, registration.url, scratch.new_folder("archive")))
            )
            package.discard()
        yield packed


def deposit(packed: Packed, settings: Settings) -> list[Planned]:
    """Hands the archives and the plan to the coordinator."""
    coordinator, plan = open_coordinator(), [planned for planned, _ in packed]
    for planned, path in packed:
        archive_transfer.send(coordinator, planned.archive_id, path)
    ray.get(coordinator.expect.remote(plan, replace(settings, journal_dir=settings.journal_dir.absolute())))
    return plan


def application(plan: Sequence[Planned], settings: Settings) -> Any:
    coordinator = open_coordinator()
    models = {planned.deployment: _deployment(planned).bind(planned, settings, coordinator) for planned in plan}
    gateway = serve.deployment(
        Gateway,
        name=GATEWAY,
        ray_actor_options=ON_THE_HEAD | _ONE_LOOP,
        max_ongoing_requests=settings.max_connections,
        max_surge_percent=100,
        graceful_shutdown_timeout_s=settings.drain_timeout + 5,
        logging_config={"enable_access_log": settings.access_log},
    )
    return gateway.bind(plan, settings, coordinator, models)


def _deployment(planned: Planned) -> Any:
    try:
        options = {"name": planned.deployment, "logging_config": {"enable_access_log": False}, **planned.options}
        options["ray_actor_options"] = planned.options["ray_actor_options"] | _ONE_LOOP
        return serve.deployment(Replica, **options)
    except (ValueError, TypeError) as error:
        raise ConfigError(f"Ray refuses the options of {planned.name} {planned.version}.", str(error)) from None


def _check_keys(settings: Settings, folder: Path) -> None:
    if settings.disable_token_authorization:
        return
    if "inference" not in settings.supplied_tokens:
        raise ConfigError(
            "Keys are on, but on Ray they are neither generated nor read from a file.",
            f"Put the key in {TOKEN_VARIABLES['inference']}, or set disable_token_authorization=true.",
        )
    Keys.create(settings, folder).close()

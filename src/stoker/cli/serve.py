"""`stoker serve`."""

import os
from dataclasses import replace
from typing import Annotated

from cyclopts import Parameter, validators

from stoker.cli.flags import ConfigFlag, Positive, SetFlag, TaskFlag, TrustRemoteCodeFlag, setting_flags
from stoker.cli.sagemaker import endpoint_models, private_folder
from stoker.config.addresses import Address
from stoker.config.load import load_settings
from stoker.config.sagemaker import contract_settings
from stoker.config.settings import Profile, Settings
from stoker.config.startup import startup_registrations
from stoker.domain.errors import ConfigError
from stoker.domain.spec import Registration
from stoker.store.targets import expand_target, split_name

_ADDRESSES = ("inference_address", "management_address", "metrics_address")


def serve(
    *targets: str,
    host: str | None = None,
    port: Annotated[int | None, Parameter(validator=validators.Number(gte=1, lte=65533))] = None,
    workers: Positive = None,
    max_workers: Positive = None,
    batch_size: Positive = None,
    task: TaskFlag = None,
    trust_remote_code: TrustRemoteCodeFlag = False,
    config: ConfigFlag = None,
    set_: SetFlag = None,
    reload: bool = False,
    sagemaker: bool = False,
) -> int:
    """Serve models in the foreground.

    Example: `stoker serve resnet.mar --workers 2 --set job_queue_size=500`

    Parameters
    ----------
    targets
        What to serve: a handler .py file, a model folder, a .mar or .tar.gz archive, or a folder of archives. It can
        also be hf://ORG/NAME, a .onnx file or a .joblib file. Write NAME=TARGET to choose the model's name.
    host
        The address to listen on. The default is 127.0.0.1. If other machines can reach it, clients must send a key.
    port
        The port for predictions. The default is 8080. The management API and metrics use the next two ports.
    workers
        The number of worker processes for each model.
    max_workers
        Add and remove workers as demand changes, between --workers (or one) and this number for each model.
    batch_size
        The most requests in one call of a handler.
    reload
        Replace the workers when a .py file in a model's folder changes.
    sagemaker
        Run as a SageMaker container: serve /opt/ml/model with its code/inference.py on 0.0.0.0, and ask for no keys.
    """
    if host and ("/" in host or host.count(":") == 1):
        raise ConfigError(f"--host takes a name or an IP address, not {host!r}.", "The port goes in --port.")
    flags = setting_flags(set_, trust_remote_code)
    pinned = {"min_workers": workers, "max_workers": workers, "batch_size": batch_size}
    if max_workers:
        if max_workers < (workers or 1):
            raise ConfigError(f"--max-workers ({max_workers}) is less than --workers ({workers}).")
        pinned |= {"min_workers": workers or 1, "max_workers": max_workers, "autoscale": True}
    if sagemaker:
        with private_folder() as private:
            contract = contract_settings(os.environ, host, port, private)
            _refuse_lost_tls(load_settings(Profile.STOKER, file=config, flags=flags, serves=False), contract, flags)
            flags = {**contract, **flags}
            if workers:  # also for the models that a multi-model endpoint loads later
                flags["default_workers_per_model"] = str(workers)
            settings = load_settings(Profile.STOKER, file=config, flags=flags, open_by_default=True)
            return _run(settings, endpoint_models(targets), pinned, reload)

    if host or port:
        written = load_settings(Profile.STOKER, file=config, flags=flags, serves=False)
        flags = {**_addresses(written, host, port), **flags}
    settings = load_settings(Profile.STOKER, file=config, flags=flags)
    models = _expand(targets, task) if targets else startup_registrations(settings)
    if not models and not settings.enable_model_api:
        raise ConfigError(
            "Nothing to serve.", "Name a handler, a model folder, an archive or a store: stoker serve m.mar"
        )
    return _run(settings, models, pinned, reload)


def _run(settings: Settings, models: list[Registration], flags: dict[str, int | None], reload: bool) -> int:
    from stoker.server import run

    pinned = {key: value for key, value in flags.items() if value}
    models = [replace(model, pinned={**model.pinned, **pinned}) for model in models]
    return run(settings, registrations=models, reload=reload)


def _refuse_lost_tls(written: Settings, contract: dict[str, str], flags: dict[str, str]) -> None:
    for key in _ADDRESSES:
        address = getattr(written, key)
        if address.scheme == "https" and key not in flags and contract.get(key, "").startswith("http:"):
            raise ConfigError(
                f"{key} is {address}, but --sagemaker would serve plain text at {contract[key]}.",
                f"Remove that setting, or keep it with --set {key}={address}.",
            )


def _addresses(settings: Settings, host: str | None, port: int | None) -> dict[str, str]:
    flags = {}
    for offset, key in enumerate(_ADDRESSES):
        given = getattr(settings, key)
        if given.scheme == "unix":
            given = getattr(Settings(), key)
        flags[key] = str(Address(given.scheme, (host or given.host).strip("[]"), port + offset if port else given.port))
    return flags


def _expand(targets: tuple[str, ...], task: str | None) -> list[Registration]:
    """A target that is missing does not keep the others from being served. It becomes an incident."""
    models: list[Registration] = []
    errors = []
    for target in targets:
        try:
            models += expand_target(target, task)
        except ConfigError as error:
            if task:
                raise  # it would be tried again without its task
            errors.append(error)
            name, location = split_name(target)
            models.append(Registration(location, name, at_startup=True, from_command_line=True))
    if len(errors) == len(targets):
        raise errors[0]
    return models

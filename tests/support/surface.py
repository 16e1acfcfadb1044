"""Lists what users depend on, one fact a line, from the code itself and from a running server."""

import argparse
import ast
import asyncio
import contextlib
import dataclasses
import inspect
import typing
from importlib.metadata import distribution
from pathlib import Path
from unittest import mock

import yaml
from grpc_reflection.v1alpha.proto_reflection_descriptor_database import ProtoReflectionDescriptorDatabase
from prometheus_client.parser import text_string_to_metric_families

import stoker
from stoker.adapters.grpc.schema import POOL
from stoker.adapters.tokens import Keys
from stoker.cli.main import app
from stoker.config.metrics_yaml import BUILT_IN
from stoker.config.model_keys import MODEL_KEYS
from stoker.config.policies import policies_of
from stoker.config.settings import DECLARATIONS, NO_EFFECT, TOKEN_VARIABLES, Profile, Settings
from stoker.domain.incident import Kind, Outlook, Phase
from stoker.domain.spec import Tuning
from stoker.engine.engine import Engine
from stoker.server.apps import RouteMaker
from stoker.store.scratch import Scratch
from stoker.telemetry.hub import Telemetry
from support.grpc_client import channel

# Predictions are matched by code and not by a table, so these are put to it.
PREDICTION_PATHS = [
    "/predictions/{name}",
    "/predictions/{name}/{version}",
    "/explanations/{name}",
    "/explanations/{name}/{version}",
    "/invocations",
    "/models/{name}/invoke",
    "/{name}/predict",
    "/{name}/{version}/predict",
    "/v1/audio/transcriptions",
    "/v1/chat/completions",
    "/v1/completions",
    "/v1/embeddings",
    "/v1/rerank",
    "/v1/models/{name}:predict",
    "/v1/models/{name}:explain",
    "/v2/models/{name}/infer",
    "/v2/models/{name}/explain",
    "/v2/models/{name}/versions/{version}/infer",
    "/v2/models/{name}/versions/{version}/explain",
]


def shown(value):
    return repr(value) if isinstance(value, str) else str(value)


def commands():
    for script in distribution("stoker").entry_points.select(group="console_scripts"):
        yield f"command {script.name}"
        if script.name == "stoker":
            yield from _subcommands("stoker", app)
        else:
            yield from _legacy_flags(script.name, script.load())


def _subcommands(words, parent):
    for name in parent:
        if name.startswith("-"):
            yield f"command {words} {name}"
            continue
        command, path = parent[name], f"{words} {name}"
        yield f"command {path}"
        if command.default_command is None:
            yield from _subcommands(path, command)
            continue
        arguments = command.assemble_argument_collection(default_parameter=app.default_parameter)
        for position, argument in enumerate(each for each in arguments if not each.children):
            flags = [flag for flag in argument.names if flag.startswith("-")] or [f"argument {position + 1}"]
            default = argument.field_info.default
            # Some releases of cyclopts take None out of a union, and some leave it.
            hints = (argument.hint, *typing.get_args(argument.hint))
            choices = [word for hint in hints if typing.get_origin(hint) is typing.Literal for word in hint.__args__]
            yield from _flag(
                path, flags, argument.required, None if default is inspect.Parameter.empty else default, choices
            )


def _legacy_flags(name, main):
    """Stops `main` at the point where it would read its arguments."""
    with mock.patch.object(argparse.ArgumentParser, "parse_args", autospec=True, side_effect=SystemExit) as parse:  # noqa: SIM117
        with contextlib.suppress(SystemExit):
            main()
    for action in parse.call_args.args[0]._actions:
        default = None if action.default is argparse.SUPPRESS else action.default
        yield from _flag(name, action.option_strings, action.required, default, action.choices or ())


def _flag(command, flags, is_required, default, choices):
    for flag in flags:
        yield f"command {command} {flag}" + (
            " (required)" if is_required else f" = {shown(default)}" if default else ""
        )
        yield from (f"command {command} {flag} takes {choice}" for choice in choices)


def settings():
    for key, declared in DECLARATIONS.items():
        usual = declared.defaults[Profile.TORCHSERVE]
        yield f"setting {key} = {shown(usual)}"
        for profile, default in declared.defaults.items():
            if default != usual:
                yield f"setting {key} = {shown(default)} under {profile.value}"
        variables = [declared.variable_name(key, prefix) for prefix in ("STOKER_", "TS_", "MMS_")]
        yield f"setting {key} is read from {', '.join(filter(None, variables))}"
        if "`" in declared.kind.name:
            yield from (f"setting {key} takes {word.strip('`')}" for word in declared.kind.name.split(", "))
    yield from (f"setting {key} is accepted" for keys in NO_EFFECT.values() for key in keys)
    yield from (f"variable {name}" for name in TOKEN_VARIABLES.values())


def model_keys():
    for name, key in MODEL_KEYS.items():
        yield f"model-yaml {name} = {shown(getattr(Tuning(), key.field))}"


def chart_values(values=None, prefix=""):
    values = values or yaml.safe_load((Path(__file__).parents[2] / "deploy/helm/stoker/values.yaml").read_text())
    for key, value in values.items():
        if value and isinstance(value, dict):
            yield from chart_values(value, f"{prefix}{key}.")
        else:
            yield f"helm {prefix}{key} = {shown(value)}"


def as_recorded(path):
    """What a placeholder is called matters to no client."""
    path = path.replace("/ready/{model_name}", "/ready/{model}").replace("{model_version}", "{version}")
    return path.replace("{model_name}", "{name}").replace("{workflow_name}", "{name}")


def routes(folder):
    async def of(profile, scratch):
        given = Settings(profile=profile, ts_open_inference_protocol=True, log_location=folder, metrics_location=folder)
        telemetry = Telemetry(given)
        engine = Engine(given, policies_of(given), scratch, telemetry, None)
        maker, keys = RouteMaker(engine, telemetry), Keys.create(given, folder)
        tables = {
            role: maker.routes([role], keys, role == "inference") for role in ("inference", "management", "metrics")
        }
        await engine.stop(0)
        return tables

    found = {}
    for profile in (Profile.STOKER, Profile.TORCHSERVE, Profile.MMS):
        with contextlib.closing(Scratch.create()) as scratch:
            for role, table in asyncio.run(of(profile, scratch)).items():
                lines = [f"{as_recorded(r.path)} {method}" for r in table.others for method in r.methods - {"HEAD"}]
                lines += [f"{path} predicts" for path in PREDICTION_PATHS if table.find_target(path)]
                for line in lines:
                    found.setdefault(f"route {role} {line}", {})[profile.value] = True
    return [line if len(under) == 3 else f"{line} under {', '.join(under)}" for line, under in found.items()]


def grpc_methods(server):
    for role, port in (("inference", server.grpc_inference_port), ("management", server.grpc_management_port)):
        with channel(port) as over:
            services = ProtoReflectionDescriptorDatabase(over).get_services()
        for service in services:
            yield f"grpc {role} {service}"
            if service.startswith("grpc."):  # health and reflection, whose methods are not ours to pin
                continue
            for method in POOL.FindServiceByName(service).methods:
                request = "stream " * method.client_streaming + method.input_type.name
                reply = "stream " * method.server_streaming + method.output_type.name
                yield f"grpc {role} {service}/{method.name}({request}) -> {reply}"
                yield from _fields(method.input_type)
                yield from _fields(method.output_type)


def _fields(message):
    for field in message.fields:
        yield f"grpc field {message.full_name}.{field.name} = {field.number}, of type {field.type}"
        if field.message_type and not field.message_type.full_name.startswith("google."):
            yield from _fields(field.message_type)


def metrics(server):
    page = server.metrics.get("/metrics").text
    yield from (f"metric {line[7:]}" for line in page.splitlines() if line.startswith("# TYPE stoker_"))
    for family in text_string_to_metric_families(page):
        if family.name.startswith("stoker_") and "gpu" not in family.name:  # which has samples only with a GPU
            yield from (f"metric {each.name} has the label {label}" for each in family.samples for label in each.labels)
    for metric in (*BUILT_IN.server, *BUILT_IN.model):
        yield f"metric {metric.name} {metric.type} in {metric.unit}, by {', '.join(metric.dimensions)}"


def incident_words():
    return [f"incident {words.__name__.lower()} {word.value}" for words in (Kind, Phase, Outlook) for word in words]


def python_names():
    for name in stoker.__all__:
        yield from _described(f"stoker.{name}", getattr(stoker, name))
    yield from (f"python stoker.RequestFailed.{name}" for name in vars(stoker.RequestFailed(503, b"")))


def _described(name, value):
    yield f"python {name}"
    if inspect.isclass(value):
        yield from (
            f"python {name} is a {base.__name__}" for base in value.__mro__[1:-2] if base.__name__ in stoker.__all__
        )
        if dataclasses.is_dataclass(value):
            yield from (f"python {name}.{field.name}" for field in dataclasses.fields(value) if field.name[0] != "_")
        elif value is stoker.Client:  # the only one that users make themselves
            yield from _parameters(name, value)
        for owner in value.__mro__:
            for member in vars(owner) if owner.__module__.startswith("stoker.") else ():
                if not member.startswith("_") or member in ("__enter__", "__iter__"):
                    yield from _described(f"{name}.{member}", getattr(value, member))
    elif inspect.isfunction(value):
        yield from _parameters(name, value)


def _parameters(name, function):
    given = [each for each in inspect.signature(function).parameters.values() if each.name != "self"]
    for position, parameter in enumerate(given, 1):
        place = f", argument {position}" if parameter.kind <= parameter.POSITIONAL_OR_KEYWORD else ""
        yield f"python {name}({parameter.replace(annotation=parameter.empty)}){place}"


def module_names():
    """Read and not imported, since some need torchvision or Ray."""
    package = Path(stoker.__file__).parent
    shims = package / "shims"
    modules = {"stoker.ray": package / "ray.py"}
    for path in [*shims.glob("ts/**/*.py"), *shims.glob("mms/**/*.py"), *shims.glob("model_archiver/**/*.py")]:
        modules[".".join(path.relative_to(shims).with_suffix("").parts).removesuffix(".__init__")] = path
    for module, path in modules.items():
        if "._" in module:
            continue
        yield f"python {module}"
        for node in ast.parse(path.read_text()).body:
            match node:
                case ast.ClassDef(name=name) | ast.FunctionDef(name=name) if not name.startswith("_"):
                    yield f"python {module}.{name}"
                case ast.Assign(targets=[ast.Name(id="__all__")], value=names):
                    yield from (f"python {module}.{name}" for name in ast.literal_eval(names))

"""The flags that several commands share, each with its help text."""

from pathlib import Path
from typing import Annotated, Literal

from cyclopts import Parameter, validators

from stoker.config.settings import Profile
from stoker.domain.errors import ConfigError
from stoker.domain.tasks import PretrainedTask

PROFILES = {"stoker": Profile.STOKER, "torchserve": Profile.TORCHSERVE, "multi-model-server": Profile.MMS}

Positive = Annotated[int | None, Parameter(validator=validators.Number(gte=1))]

ConfigFlag = Annotated[Path | None, Parameter(help="The file of settings. The default is ./config.properties.")]
SetFlag = Annotated[
    list[str] | None, Parameter(name="--set", json_list=False, help="Change a setting, as KEY=VALUE. Can be repeated.")
]
AsFlag = Annotated[
    Literal["stoker", "torchserve", "multi-model-server"],
    Parameter(name="--as", help="Use this command's default settings. The default is stoker."),
]

TaskFlag = Annotated[
    PretrainedTask | None,
    Parameter(
        help="The task of a Hugging Face model, such as embeddings, if Stoker cannot tell it from the model's files."
    ),
]
TrustRemoteCodeFlag = Annotated[bool, Parameter(help="Run the Python code that comes with a Hugging Face model.")]

ContentTypeFlag = Annotated[
    str | None, Parameter(help="The inputs' content type. By default it is inferred from each file's name or content.")
]
_Tolerance = Annotated[float, Parameter(validator=validators.Number(gte=0))]
RtolFlag = Annotated[
    _Tolerance,
    Parameter(help="The relative tolerance for floating-point numbers in the answers. The default is 0.001."),
]
AtolFlag = Annotated[
    _Tolerance,
    Parameter(help="The absolute tolerance for floating-point numbers in the answers. The default is 0.0001."),
]

ServerConfigFlag = Annotated[
    Path | None, Parameter(help="The server's config file. Needed only if it sets journal_dir.")
]
JournalFlag = Annotated[
    Path | None,
    Parameter(help="The folder where the server saves incidents (its journal_dir), if it is not logs/stoker."),
]


def setting_flags(set_: list[str] | None, trust_remote_code: bool = False) -> dict[str, str]:
    return dict(map(_split_setting, set_ or ())) | ({"trust_remote_code": "true"} if trust_remote_code else {})


def _split_setting(text: str) -> tuple[str, str]:
    key, equals, value = text.partition("=")
    if not equals:
        raise ConfigError(f"--set takes KEY=VALUE, not {text!r}.")
    return key.strip(), value

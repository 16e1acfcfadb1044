"""transformers and the Hugging Face Hub."""

from stoker.domain.incident import Outlook
from stoker.policy.diagnosis.packaging import HOLDS
from stoker.policy.diagnosis.rule import Rule, When

_OUT_OF_REACH = [r"We couldn't connect to '\S+' to load", r"LocalEntryNotFoundError", r"OfflineModeIsEnabled"]
_PACK = "Pack the model's files, tokenizer included, and load them from {model_dir}."

RULES = [
    Rule(
        "gated_model",
        errors=[r"trying to access a gated repo", r"GatedRepoError"],
        cause=[
            "The model is gated on the Hugging Face Hub, and the worker has no token of an account that may read it."
        ],
        advice=[
            "Accept the model's terms on the Hub with the account whose token the worker has.",
            When("Set HF_TOKEN in the server's environment.", hub_token="$"),
        ],
    ),
    Rule(
        "hub_offline",
        errors=_OUT_OF_REACH,
        facts={"hub_offline": "true"},
        cause=[
            "The handler loads from the Hugging Face Hub, but offline mode is on and the files are not in the cache."
        ],
        advice=[_PACK],
    ),
    Rule(
        "hub_out_of_reach",
        errors=_OUT_OF_REACH,
        outlook=Outlook.TRANSIENT,
        cause=[
            "The handler loads from the Hugging Face Hub, which it cannot reach, and the files are not in the cache."
        ],
        advice=[_PACK],
    ),
    Rule(
        "model_folder_missing",
        errors=[r"Repo id must (?:be in the form|use alphanumeric)[^\n]{0,300}?: '(?P<path>[^']{1,300})'"],
        facts={"missing": "file"},
        cause=["The folder {path} does not exist, so from_pretrained took it for a name on the Hub.", HOLDS],
        advice=["Build the path from {model_dir}."],
    ),
    Rule(
        "model_folder_without_weights",
        errors=[r"Error no file named"],
        cause=["The folder given to from_pretrained has no weights file under a name that it looks for.", HOLDS],
        advice=["Pack model.safetensors or pytorch_model.bin beside config.json."],
    ),
    Rule(
        "model_folder_without_config",
        errors=[r"Unrecognized model in"],
        cause=["The folder given to from_pretrained has no config.json with a model_type.", HOLDS],
        advice=["Pack the config.json that save_pretrained wrote."],
    ),
    Rule(
        "transformers_too_old",
        errors=[r"model type `(?P<name>[\w.-]+)` but Transformers does not recognize"],
        cause=["The installed transformers does not know the architecture {name}.", "Installed: {library}."],
        advice=["Upgrade transformers to the version that saved the model, or import the package that adds {name}."],
    ),
]

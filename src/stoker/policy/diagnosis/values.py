"""The values that rules match on and quote: the evidence's facts, and those that follow from it."""

import re
from collections.abc import Sequence

from stoker.domain.incident import Fault, MemoryFigures, Phase
from stoker.policy.diagnosis.handlers import PARAMETERS
from stoker.policy.diagnosis.imports import DISTRIBUTIONS
from stoker.policy.diagnosis.removals import removal
from stoker.policy.frames import describe_place, is_the_models
from stoker.wire.reports import Raised, StackFrame

LOADING = (Phase.UNPACK, Phase.INSTALL, Phase.IMPORT, Phase.INITIALIZE)

# The worker's facts that only serve rules. Each is one of a few fixed words or a name in the model's code.
FINDINGS = (
    *("packaging", "missing", "named_in_code", "module_owner", "python_version", "own_file", "object_is", "failed_on"),
    *("body_is_json", "weights_whole", "map_location", "layer", "input_dtype", "model_dtype", "hub_token"),
    *("table", "absent_key", "known_keys", "override", "base_method", "unset_attribute", "loop"),
    *("embedding", "table_rows", "torch_save", "pickle_dump"),
)

_DOING = {Phase.REQUEST: "while it served a request", Phase.IDLE: "while it was idle"}
_FOLDER = re.compile(r"(?<= )/\S+/")
_PACKAGE = re.compile(r"-packages/(\w+)")
_TORCH = ("torch.save", "torch.load", r"/torch/serialization\.py")
# For each format: what writes it, what reads it, and a pattern for that reader's frames.
_FORMATS = {
    "torch": _TORCH,
    "old_torch": _TORCH,
    "torchscript": ("torch.jit.save", "torch.jit.load", r"/torch/(?:jit/_)?serialization\.py"),
    "pickle": ("pickle or joblib", "pickle.load or joblib.load", r"\b(?:pickle|joblib|dill)\.load"),
    "safetensors": ("safetensors", "safetensors.torch.load_file", r"/safetensors/|safe_open"),
    "gzip": ("gzip", "gzip.open, or unpack it first", r"/gzip\.py"),
}


def values_of(fault: Fault, raised: Raised | None, groups: dict[str, str]) -> dict[str, str]:
    """`raised` is the exception that a rule's pattern matched, with these named groups."""
    evidence = fault.evidence
    frames = raised.frames if raised else evidence.stack
    url = evidence.facts.get("url", "")
    facts = evidence.facts
    packaging = facts.get("packaging", "archive")
    module, name = groups.get("module", ""), groups.get("name", "")
    values = {
        "packaging": packaging,
        "archive": "archive" if packaging == "archive" else "model's folder",
        "model_dir": "model_fn's model_dir" if packaging == "sagemaker" else "context.system_properties['model_dir']",
        "source": next((frame.source for frame in reversed(frames) if is_the_models(frame)), ""),
        # While serving, a file's name may be the client's choice.
        "fixed_name": "true" if fault.phase in LOADING else facts.get("named_in_code", ""),
        "module_import": re.sub(r"(/__init__)?\.py$", "", facts.get("module_file", "")).replace("/", "."),
        "parameters": PARAMETERS.get(groups.get("method", ""), ""),
        "phase": fault.phase.value,
        "doing": _DOING.get(fault.phase, "while it loaded the model"),
        "place": describe_place(evidence.stack),
        "innermost_file": frames[-1].file if frames else "",
        "package": _package(frames),
        "last_output": brief(_FOLDER.sub("", " ".join(evidence.output[-4:]))),
        "other_url": url if url not in evidence.facts.get("error", "") else "",
        "weights": evidence.facts.get("weights_file") or ("The weights file" if fault.phase in LOADING else ""),
        "distribution": DISTRIBUTIONS.get(module.partition(".")[0], ""),
        **removal(module, name, facts.get("python_version", ""), facts.get("library", "")),
        **_reader(facts.get("weights_format", ""), frames),
        **(_memory(evidence.memory, evidence.facts) if evidence.memory else {}),
        **evidence.facts,
        **groups,
    }
    if raised and "error" not in values and "result_path" not in values:
        values["error"] = describe_error(raised)
    return {name: value for name, value in values.items() if value}


def describe_error(raised: Raised) -> str:
    return f"{raised.type}: {brief(raised.message)}" if raised.message.strip() else raised.type


def brief(text: str) -> str:
    text = " ".join(text.split())
    return text if len(text) <= 400 else f"{text[:250]} ... {text[-150:]}"


def describe_size(size: float) -> str:
    if size >= 1 << 30:
        return f"{size / (1 << 30):.1f} GB"
    megabytes = size / (1 << 20)
    return f"{megabytes:.0f} MB" if megabytes >= 10 else f"{megabytes:.2g} MB"


def _package(frames: Sequence[StackFrame]) -> str:
    return next((found[1] for frame in reversed(frames) if (found := _PACKAGE.search(frame.file))), "")


def _reader(found: str, frames: Sequence[StackFrame]) -> dict[str, str]:
    """What writes and reads a file of this format, and whether the code used something else."""
    if found not in _FORMATS:
        return {}
    writer, reader, signs = _FORMATS[found]
    is_used = any(re.search(signs, f"{frame.file} {frame.source}") for frame in frames)
    return {"writer": writer, "reader": reader, "wrong_reader": "" if is_used else "true"}


def _memory(memory: MemoryFigures, facts: dict[str, str]) -> dict[str, str]:
    sizes = memory.workers | ({"the front": memory.front} if memory.front else {})
    values = {
        "memory_limit": describe_size(memory.limit),
        "limit_source": memory.limit_source,
        "memory_used": describe_size(memory.used),
        "worker_sizes": ", ".join(f"{name} {describe_size(size)}" for name, size in sizes.items()),
        "oom_kill": "true" if memory.oom_kill_count_rose else "",
    }
    if memory.growth_per_request > 0:
        megabytes = memory.growth_per_request / (1 << 20)
        values["growth"] = f"{megabytes:.0f} MB" if megabytes >= 10 else describe_size(memory.growth_per_request)
    grown = int(facts["grown_bytes"]) if facts.get("grown_bytes", "").isdecimal() else 0
    explained = sum(holder.size for holder in memory.holders) >= grown / 4
    # What a graph keeps alive is not counted in its tensor's size, so a small holder can explain much.
    graphs = [holder for holder in memory.holders if holder.keeps_autograd_graph]
    holder = max(memory.holders if explained else graphs or memory.holders, key=lambda h: h.size, default=None)
    if holder:
        values["holder"] = f"{holder.path}: {holder.description}, {describe_size(holder.size)}"
        values["holder_path"] = holder.path
    if holder and holder.keeps_autograd_graph:
        values["held_by"] = "autograd"
    elif not explained and facts.get("census", "complete") == "complete":
        values["held_by"] = "native code"
    return values

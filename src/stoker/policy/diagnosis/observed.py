"""Faults that the engine sees for itself, with no exception to match. The first rule whose facts match applies."""

from stoker.domain.incident import Kind, Outlook
from stoker.policy.diagnosis.rule import Rule, When

_STUCK = "The worker was at {place}."
_LIMIT = "The limit is {timeout_seconds} s ({timeout_setting})."
_RAISE_TIMEOUT = "If the work really takes that long, raise {timeout_setting}."
_ONE_EACH = "Return a list with one item for each request"
_GROWTH = [
    "The worker's memory keeps growing.",
    "It grew by {growth} per request.",
    "It was about to pass max_worker_memory ({max_worker_memory}).",
]
_REPLACED = "Until then, Stoker replaces the worker before it reaches the limit."

RULES = {
    Kind.LOAD_TIMEOUT: [
        Rule(
            "gpu_check_hung",
            facts={"gpu_check": "hung"},
            kind=Kind.GPU_ERROR,
            outlook=Outlook.UNKNOWN,
            cause=[
                "The GPU check timed out: CUDA did not start and run one small kernel.",
                "It had {timeout_seconds} s.",
                _STUCK,
            ],
            advice=["Check that nvidia-smi answers, and that the driver and the torch build support this GPU."],
        ),
        Rule(
            "load_timeout",
            outlook=Outlook.UNKNOWN,
            cause=["Loading timed out.", _LIMIT, _STUCK],
            advice=[_RAISE_TIMEOUT, "Otherwise the stack shows what it was waiting for."],
        ),
    ],
    Kind.TIMEOUT: [
        Rule(
            "streamed_to_nobody",
            facts={"streamed_to_nobody": "true"},
            outlook=Outlook.POISONED,
            cause=["The handler went on for too long after the clients of its stream had left.", _LIMIT, _STUCK],
            advice=["Have the handler stop once context.is_cancelled(idx) is true."],
        ),
        Rule(
            "timeout",
            outlook=Outlook.POISONED,
            cause=["The request timed out.", _LIMIT, _STUCK],
            advice=[_RAISE_TIMEOUT, "Otherwise the stack shows what it was waiting for."],
        ),
    ],
    Kind.BAD_OUTPUT: [
        Rule(
            "output_not_a_list",
            facts={"reason": "not_a_list"},
            outlook=Outlook.THIS_REQUEST,
            cause=["The handler did not return a list.", "It returned {returned_type}."],
            advice=[f"{_ONE_EACH}, as in `return [result]`."],
        ),
        Rule(
            "output_wrong_length",
            facts={"reason": "wrong_length"},
            outlook=Outlook.THIS_REQUEST,
            cause=[
                "The handler did not return one item for each request.",
                "It returned {returned_length} for a batch of {batch_size}.",
            ],
            advice=[
                f"{_ONE_EACH}, in order, and wrap several rows for one request in one item.",
                When(
                    "If the handler reads only data[0], use a batch size of 1 until it is fixed.", batch_size="(?!1$)"
                ),
            ],
        ),
        Rule(
            "bad_typed_result",
            facts={"bad_result": "."},
            outlook=Outlook.THIS_REQUEST,
            cause=["The handler's result cannot be sent. {bad_result}"],
            advice=["Return what the annotation says, or change it. In place of NaN, return None or raise Reject."],
        ),
        Rule(
            "output_not_serialisable",
            facts={"reason": "unserialisable"},
            outlook=Outlook.THIS_REQUEST,
            cause=[
                "The handler's result cannot be written as JSON.",
                "{result_path} is of type {result_type}.",
                "{error}",
            ],
            advice=["Convert it with list(), .tolist() or str(), and decode or base64-encode bytes."],
        ),
    ],
    Kind.RESPONSE_TOO_LARGE: [
        Rule(
            "response_too_large",
            outlook=Outlook.THIS_REQUEST,
            cause=["The reply is larger than max_response_size.", "It has {size} bytes.", "The limit is {limit}."],
            advice=["Raise max_response_size, or maxResponseSize in the model's YAML, or return less."],
        )
    ],
    Kind.BAD_ARCHIVE: [
        Rule(
            "name_taken",
            facts={"error": r"Model version .+ is already registered for model "},
            cause=["{url} has the name and version of a model that is already registered."],
            advice=["Leave one out, or give it another name, as NAME={url}."],
        ),
        Rule("cannot_serve", facts={"fix": "."}, cause=["{error}"], advice=["{fix}"]),
        Rule(
            "bad_archive",
            cause=["The archive cannot be used.", "{error}", "It came from {other_url}."],
            advice=["Check that the file is there and whole, and rebuild it if need be."],
        ),
    ],
    Kind.INSTALL_FAILED: [
        Rule(
            "install_failed",
            outlook=Outlook.UNKNOWN,
            cause=["The model's requirements could not be installed.", "The installer said: {last_output}"],
            advice=["Correct the requirements file, or check that the package index can be reached from here."],
        )
    ],
    Kind.OUT_OF_MEMORY: [
        Rule(
            "killed_for_memory",
            facts={"oom_kill": "true"},
            outlook=Outlook.POISONED,
            cause=[
                "The worker ran out of memory and the kernel killed it {doing}.",
                "The limit is {memory_limit} ({limit_source}).",
                "Last known sizes: {worker_sizes}.",
                "It had been growing by {growth} per request.",
                "Requests in flight: {request_ids}.",
                "It was at {place}.",
            ],
            advice=["Give the server more memory, or use fewer workers, smaller batches or smaller inputs."],
        ),
        Rule(
            "does_not_fit",
            outlook=Outlook.UNKNOWN,
            cause=[
                "The server is out of memory for this model.",
                "The limit is {memory_limit} ({limit_source}), and {memory_used} is in use.",
                "Last known sizes: {worker_sizes}.",
            ],
            advice=["Give the server more memory, or unload another model."],
        ),
    ],
    Kind.MEMORY_LEAK: [
        Rule(
            "leak_outside_python",
            facts={"held_by": "native code"},
            outlook=Outlook.POISONED,
            cause=[
                *_GROWTH,
                "The growth is outside Python's objects.",
                "The biggest holder among those is only {holder}.",
            ],
            advice=[
                "Look for a native library that leaks or caches, or try MALLOC_ARENA_MAX=2 against fragmentation.",
                _REPLACED,
            ],
        ),
        Rule(
            "leak_of_autograd_graphs",
            facts={"held_by": "autograd"},
            outlook=Outlook.POISONED,
            cause=[*_GROWTH, "The biggest holder is {holder}. Its tensors keep their autograd graphs alive."],
            advice=[
                "Run the model under torch.inference_mode(), and store .detach() or .item() of a result.",
                _REPLACED,
            ],
        ),
        Rule(
            "leak",
            outlook=Outlook.POISONED,
            cause=[*_GROWTH, "The biggest holder is {holder}."],
            advice=[
                "Stop adding to {holder_path}, or bound it. gc.collect() cannot free what is still held.",
                When("Call pyplot.close(figure) when a figure is done.", holder_path=r"matplotlib\."),
                _REPLACED,
            ],
        ),
    ],
}

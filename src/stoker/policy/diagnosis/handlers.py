"""Mistakes in a handler's shape, and in its use of the server's API."""

from stoker.domain.incident import Outlook
from stoker.policy.diagnosis.rule import Rule, When

RULES = [
    Rule("typed_handler", errors=[r"^Unservable: "], cause=["{typed_problem}"], advice=["{typed_fix}"]),
    Rule(
        "no_entry_point",
        errors=[r"^NoEntryPoint: "],
        cause=[
            "The handler has nothing to call.",
            "Its module has no function {function}, and no class of its own.",
            "Its class {handler_class} has no method handle.",
        ],
        advice=[
            "Define {function}(batch, context), or name another function as FILE.py:FUNCTION.",
            "Give {handler_class} a method handle(self, batch, context), or derive it from BaseHandler.",
            "A typed handler has a predict with annotated parameters instead.",
        ],
    ),
    Rule(
        "wrong_signature",
        errors=[r"^TypeError: (?P<called>(?:\w+\.)?(?P<method>\w+))\(\) (?:takes|missing) "],
        # With no frame of the model's, the call was Stoker's own.
        facts={"innermost_file": "$", "parameters": "."},
        outlook=Outlook.UNKNOWN,
        at_load=Outlook.PERMANENT,
        cause=["{called} does not take the arguments that the server calls it with."],
        advice=["{called} {parameters}."],
    ),
    Rule(
        "batch_used_at_load",
        errors=[r"^(?:Type|Attribute)Error: .{0,40}'NoneType'"],
        facts={"phase": "initialize", "raised_in": "call without a batch"},
        cause=["A handler that is a function is called once with None for its batch, to load, and this one uses it."],
        advice=["Load the model and return when the batch is None, or write a class with initialize and handle."],
    ),
    Rule(
        "several_handler_classes",
        errors=[r"Expected only one class in custom service code"],
        cause=["The handler's module has no `handle` function, and does not define exactly one class with one."],
        advice=["Move the other classes to another module, or add a module-level handle(data, context)."],
    ),
    Rule(
        "several_model_classes",
        errors=[r"Expected only one class as model definition"],
        cause=["The model file does not define exactly one class, so the base handler cannot tell which is the model."],
        advice=["Keep only the model's class in that file, and import its parts from another."],
    ),
    Rule(
        "base_method_not_called",
        errors=[r"^(?:Attribute|Type)Error: '\w+' object "],
        outlook=Outlook.UNKNOWN,
        cause=["{base_method} sets self.{unset_attribute}, but {override} replaces it and does not call it."],
        advice=["Call the base's method with super() in {override}, or set self.{unset_attribute} there."],
    ),
    Rule(
        "context_not_set_yet",
        errors=[r"^AttributeError: 'NoneType' object "],
        facts={"object_is": "unset context", "phase": "initialize"},
        cause=["self.context is still None while the model loads: BaseHandler sets it when a request arrives."],
        advice=["Use the context that initialize is given, or begin initialize with self.context = context."],
    ),
    Rule(
        "environment_variable_not_set",
        errors=[r"^KeyError: '(?P<name>\w+)'$"],
        facts={"object_is": "environment"},
        outlook=Outlook.UNKNOWN,
        cause=["The environment variable {name} is not set in the worker."],
        advice=["Set it where the server is started, or read it with os.environ.get and a default."],
    ),
    Rule(
        "none_from_absent_key",
        errors=[r"^(?:Attribute|Type)Error: 'NoneType' object "],
        outlook=Outlook.UNKNOWN,
        cause=[
            "{table} has no key {absent_key}, so its get() returned None.",
            "Its keys are {known_keys}.",
            When("The handler was given {input_types}.", absent_key="'(?:data|body)'"),
        ],
        advice=[
            When("Load the model yourself, from the files under model_dir.", known_keys=".", absent_key="'model'"),
            When(
                "Read row.get('data') or row.get('body'), which covers forms and whole bodies.",
                absent_key="'(?:data|body)'",
            ),
            When("Read a key that is there, or give get() a default.", absent_key="(?!'(?:data|body)')"),
        ],
    ),
    Rule(
        "no_such_context_attribute",
        errors=[r"^AttributeError: 'Context' object has no attribute '(?P<name>\w+)'"],
        facts={"object_is": "context"},
        outlook=Outlook.UNKNOWN,
        cause=["The context that the server passes to a handler has no {name}."],
        advice=["It has system_properties, manifest and model_name. Keep the model and other state on the handler."],
    ),
    Rule(
        "parses_command_line",
        errors=[r"^SystemExit"],
        facts={
            "innermost_file": r".*/(?:argparse|optparse|click/core)\.py",
            "source": r"(?!.*parse_\w*args\(\s*[^\s)])",
        },
        cause=["The model's code parses the command line, which is empty in a worker, and the parser exited."],
        advice=['Put the parsing under `if __name__ == "__main__":`, and take settings from the model\'s YAML.'],
    ),
    Rule(
        "reads_command_line",
        errors=[r"^IndexError: list index out of range", r"^ValueError: not enough values to unpack"],
        facts={"source": r".*\bargv\b", "innermost_file": "[^/<]"},
        cause=["The model's code reads arguments from sys.argv, and a worker is given none."],
        advice=['Put that code under `if __name__ == "__main__":`, and take settings from the model\'s YAML.'],
    ),
    Rule(
        "called_exit",
        errors=[r"^SystemExit: (?P<argument>.{1,200})", r"^SystemExit"],
        outlook=Outlook.UNKNOWN,
        cause=["The model's code called sys.exit.", "Its exit code was {argument}."],
        advice=["Raise an exception instead, which says what is wrong and does not end the worker."],
    ),
]

# What `wrong_signature` says of each function that the server calls.
PARAMETERS = {
    "handle": "must take the batch and the context",
    "initialize": "must take the context",
    "__init__": "is called with no arguments, so give each a default",
    **dict.fromkeys(("preprocess", "inference", "postprocess"), "must take one argument, the previous step's result"),
    **dict.fromkeys(("model_fn", "pre_model_fn"), "must take (model_dir)"),
    "model_warmup_fn": "must take (model_dir, model)",
    "input_fn": "must take (body, content_type)",
    "predict_fn": "must take (data, model)",
    "output_fn": "must take (prediction, accept)",
    "transform_fn": "must take (model, body, content_type, accept)",
}

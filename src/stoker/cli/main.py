"""The `stoker` command."""

import os
import sys
from typing import Any, Literal

from cyclopts import App, Parameter

from stoker import __version__
from stoker.domain.errors import StokerError
from stoker.policy.incident_text import harmless

_HELP = """A model server that survives a worker's failure and says why it happened.

```sh
stoker check sentiment --input review.json   # test the model in the folder sentiment
stoker serve sentiment                       # serve it
stoker predict sentiment review.json         # send a request, from another terminal
stoker why                                   # explain any failure
```
"""

# Named, not imported, so that each command pays only for its own imports.
_COMMANDS = {
    "check": ("check:check", "Test a model for common faults, or a config file for mistakes."),
    "compare": ("compare:compare", "Find out whether two models or servers answer alike."),
    "tune": ("tune:tune", "Find the workers, threads and batch size that serve a model fastest."),
    "serve": ("serve:serve", "Serve models in the foreground."),
    "archive": ("archive:archive", "Pack a model folder or a handler into an archive."),
    "status": ("status:status", "Show a running server's models, workers and incidents."),
    "predict": ("predict:predict", "Send one request to a model."),
    "register": ("manage:register", "Add a model to a running server."),
    "scale": ("manage:scale", "Change the number of a model's workers."),
    "unregister": ("manage:unregister", "Remove a model from a running server."),
    "rollout": ("rollout:rollout", "Move a model's requests to a new version, and back if it does worse."),
    "rollback": ("rollout:rollback", "End a rollout, or return to the previous default version."),
    "why": ("why:why", "Explain the latest failures."),
    "replay": ("replay:replay", "Run the requests behind an incident again."),
    "stack": ("stack:stack", "Show what a model's workers are doing right now."),
    "profile": ("profile:profile", "Show where a running model spends its time, and write a flame graph."),
    "ray": ("ray:app", "Serve models on a Ray cluster."),
}

app = App(name="stoker", help=_HELP, version=__version__, default_parameter=Parameter(negative=(), show_default=False))
for position, (name, (place, summary)) in enumerate(_COMMANDS.items()):
    is_running = sys.argv[1:2] == [name]  # its own help has examples, which a summary would replace
    # Else `stoker archive m --version 2.0` would print Stoker's version, pack nothing and succeed.
    flags: dict[str, Any] = {"version_flags": ()} if name == "archive" else {}
    app.command(f"stoker.cli.{place}", name=name, help=None if is_running else summary, sort_key=position, **flags)


@app.command(sort_key=len(_COMMANDS))
def completion(shell: Literal["bash", "zsh", "fish"], /) -> None:
    """Print a script that completes commands and flags.

    Example: `eval "$(stoker completion bash)"`
    """
    print(app.generate_completion(shell=shell))


def main() -> None:
    try:
        try:
            app()
        finally:
            sys.stdout.flush()
    except StokerError as error:
        sys.exit(harmless(f"stoker: {error}"))
    except BrokenPipeError:  # `stoker status | head -1`
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        sys.exit(1)

"""What `stoker compare` and `stoker replay` share. Status 1 is their finding, so a run that shows nothing is 2."""

import contextlib
import json
import os
import re
import sys
from collections.abc import Iterator

from stoker.domain.errors import ConfigError, StokerError
from stoker.policy.incident_text import as_json, harmless, render
from stoker.wire.orders import Header

INCONCLUSIVE = 2


@contextlib.contextmanager
def refusing(as_a_document: bool) -> Iterator[None]:
    """Ends the command with status 2 if the block raises StokerError."""
    try:
        yield
    except StokerError as error:
        incident = error.incident
        if as_a_document:
            fields = {"verdict": "error", "error": str(error), "incident": incident and as_json(incident)}
            print(json.dumps({"version": 1, **fields}, indent=2))
        else:
            print(
                harmless(f"stoker: {error.message}\n{render(incident)}" if incident else f"stoker: {error}"),
                file=sys.stderr,
            )
        sys.exit(INCONCLUSIVE)


def read_header(text: str) -> Header:
    if not (found := re.fullmatch(r"([\w!#$%&'*+.^`|~-]+):([^\r\n\0]*)", text, re.ASCII)):
        raise ConfigError("--header takes 'NAME: VALUE'.")  # the text may be a key, so it is not quoted
    return found[1].encode(), os.fsencode(found[2].strip())

"""Captures that no server made."""

from stoker.domain.capture import Capture, CapturedModel
from stoker.domain.incident import Evidence, Incident, Kind, Outlook, Phase


def a_capture(*batches, id="0123abcd", kind=Kind.HANDLER_ERROR, tuning=None, **evidence):
    incident = Incident(
        id, kind, "m", "1.0", Phase.REQUEST, "", "", Outlook.UNKNOWN, None, Evidence(**evidence), "", 0, 0
    )
    return Capture(incident, CapturedModel("", "", None, "stoker serve", {}, tuning or {}, {}), list(batches))

"""What a replay shows: whether a failure is the same one, and whether its absence proves anything."""

from stoker.domain.capture import Capture, CapturedCall, Inventory
from stoker.domain.incident import Incident, Kind
from stoker.policy.retry import killed_from_outside


def is_same_failure(then: Incident, now: Incident) -> bool:
    """Not by fingerprint, since that holds line numbers, and any edit moves those."""

    def outline(incident: Incident) -> object:
        evidence = incident.evidence
        raised = [(each.type, [frame.function for frame in each.frames[-1:]]) for each in evidence.exceptions[:1]]
        return incident.kind, evidence.signal, evidence.exit_code, raised

    return outline(then) == outline(now)


def changes(then: Inventory, now: Inventory) -> list[tuple[str, str | None, str | None]]:
    """The name and the two versions of Python and of each package that differs. None stands for not installed."""
    if not (then.python and now.python):
        return []
    names = sorted(then.packages | now.packages)
    versions = [(name, then.packages.get(name), now.packages.get(name)) for name in names]
    return [each for each in [("Python", then.python, now.python), *versions] if each[1] != each[2]]


def is_unchanged(then: Inventory, now: Inventory) -> bool:
    """Whether the code, the files and the packages are all known to be as they were."""
    return (
        bool(then.code and then.files) and (then.code, then.files) == (now.code, now.files) and not changes(then, now)
    )


def is_turned_away(call: CapturedCall, status: int) -> bool:
    """Whether a refusal may be of the *** that stands for a credential. In a field, that can fail any validation."""
    headers = {name.decode("latin-1") for name, _ in call.headers}
    return status in (401, 403) or (400 <= status < 500 and not headers.issuperset(call.hidden))


def doubts(capture: Capture, is_edited: bool, has_gpu: bool, is_turned_away: bool) -> list[str]:
    """Why requests that are now answered do not show that the failure is mended.

    `is_edited` says that the model's code has changed.
    """
    incident, calls = capture.incident, [call for batch in capture.batches for call in batch]
    found = [f"Request {call.id} was not kept, because {call.omitted}." for call in calls if call.omitted]
    if capture.model.tuning.get("sequence_batching"):
        found.append("The model keeps state for each sequence, and a sequence's earlier requests are not captured.")
    if (hidden := sorted({name for call in calls for name in call.hidden})) and (is_turned_away or not is_edited):
        advice = "--header supplies a header again."
        found.append(f"The failure may depend on a credential that was not kept: {', '.join(hidden)}. {advice}")
    if incident.kind is Kind.GPU_ERROR and not has_gpu:
        found.append("The failure was on a GPU, and this machine has none.")
    if incident.kind is Kind.OUT_OF_MEMORY and not is_edited:
        found.append("The model's code is as it was, and the worker may only have had more free memory this time.")
    if killed_from_outside(incident) and not is_edited:
        found.append(f"The worker was ended by {incident.evidence.signal}, which no request need have caused.")
    return found

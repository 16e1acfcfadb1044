"""A rollback as an incident."""

from dataclasses import replace

from stoker.domain.incident import Diagnosis, Evidence, Fault, Incident, Kind, Outlook, Phase
from stoker.domain.rollout import RolloutStatus, VersionFigures
from stoker.policy.memory_text import megabytes
from stoker.policy.rollout import Verdict

_AT_ONCE = "`stoker rollout {target} --now` makes it the default without a trial."
_MEND = "Mend it, pack it as another version, and roll that out."
_ADVICE = {
    "latency": f"If it is slow only at first, give it `warmup` files in its YAML. If slower is acceptable, {_AT_ONCE}",
    "rejections": f"Check that it takes the same input as the old version. If it is meant to be stricter, {_AT_ONCE}",
    "memory": f"Find what it keeps from each request with `stoker check`. If that is a bounded cache, {_AT_ONCE}",
    "room": "Give the server more memory, scale the old version down, or roll out with fewer `--workers`.",
}


def rollback_fault(status: RolloutStatus, verdict: Verdict, underlying: Incident | None) -> Fault:
    cause = f"{verdict.finding} Version {status.from_version} stays the default."
    facts = {"old_version": f"{status.from_version}: {_summary(status.old)}"}
    facts |= {"new_version": f"{status.version}: {_summary(status.new)}"}
    facts |= {"share": "shadow" if status.shadow else f"{status.percent:g} %"}
    advice = _ADVICE.get(verdict.topic, _MEND).format(target=f"{status.model_name}/{status.version}")
    evidence = Evidence(facts=facts)
    if underlying:
        cause += f" The underlying error is incident {underlying.id}: {underlying.cause}"
        advice = advice if verdict.topic == "room" else underlying.advice or advice
        evidence = replace(underlying.evidence, facts={**facts, "underlying_incident": underlying.id})
    diagnosis = Diagnosis(Kind.ROLLBACK, cause, advice, Outlook.UNKNOWN, f"rollout_{verdict.topic}")
    return Fault(Kind.ROLLBACK, status.model_name, status.version, Phase.REQUEST, evidence, diagnosis=diagnosis)


def _summary(figures: VersionFigures) -> str:
    times = f", p50 {figures.p50_ms:g} ms, p99 {figures.p99_ms:g} ms" if figures.p50_ms is not None else ""
    counts = f"{figures.requests} requests, {figures.errors} errors, {figures.rejected} rejected"
    return f"{counts}{times}, grew {megabytes(figures.memory_growth)}"

"""Whether requests would be served, as a function of the registry."""

from stoker.domain.status import Health, ModelState
from stoker.engine.registry import Entry, Registry


def server_health(registry: Registry, is_multi_tenant: bool, loads_on_demand: bool) -> Health:
    health = Health.READY
    for entry in registry:
        if registry.is_optional(entry):
            continue
        if loads_on_demand and (entry.model or entry.incident):
            continue  # a request would wait for the load, and a broken model is its own callers' concern
        if is_multi_tenant and not entry.is_required:
            continue  # one customer's broken model must not take the others down
        state = entry.state
        if state is ModelState.FAILED and (entry.is_confirmed or entry.is_required):
            return Health.FAILED
        # The first load of a model that was added later holds up nobody. Once it has served, clients rely on it.
        has_served = entry.model is not None and entry.model.pool.loads.seconds is not None
        if state is ModelState.LOADING and (entry.is_required or has_served):
            health = Health.LOADING
    return health


def model_health(entry: Entry) -> Health:
    state = entry.state
    if state in (ModelState.READY, ModelState.IDLE):  # an idle model would never wake if it got no traffic
        return Health.READY
    return Health.FAILED if state is ModelState.FAILED else Health.LOADING

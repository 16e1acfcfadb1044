"""Which routes each listener has."""

from starlette.routing import Route

from stoker.adapters.errors import describe_error
from stoker.adapters.http.app import Routes
from stoker.adapters.http.browsers import InferenceGuard, ManagementGuard
from stoker.adapters.http.routes.dashboard import TRIALS, dashboard_routes
from stoker.adapters.http.routes.docs import docs_routes
from stoker.adapters.http.routes.kserve import kserve_routes
from stoker.adapters.http.routes.metrics import metrics_routes
from stoker.adapters.http.routes.mms import MmsManagement, describe_mms_error
from stoker.adapters.http.routes.models import model_routes, token_routes
from stoker.adapters.http.routes.openapi import with_description
from stoker.adapters.http.routes.operator import operator_routes
from stoker.adapters.http.routes.probes import probe_routes
from stoker.adapters.http.routes.rollouts import rollout_routes
from stoker.adapters.http.routes.sagemaker import sagemaker_routes
from stoker.adapters.http.routes.workflows import workflow_routes
from stoker.adapters.http.targets import mms_target, no_target, torchserve_target, with_predict_route
from stoker.adapters.management import Management
from stoker.adapters.tokens import Keys
from stoker.config.addresses import Address
from stoker.config.settings import Profile, Settings
from stoker.engine.engine import Engine
from stoker.engine.workflows import Workflows
from stoker.telemetry.hub import Telemetry


def roles_by_address(settings: Settings) -> dict[Address, list[str]]:
    """Roles whose addresses are equal share one listener."""
    addresses = {"inference": settings.inference_address, "management": settings.management_address}
    if settings.enable_metrics_api:
        addresses["metrics"] = settings.metrics_address
    roles: dict[Address, list[str]] = {}
    for role, address in addresses.items():
        roles.setdefault(address, []).append(role)
    return roles


class RouteMaker:
    """Owns what the listeners' routes share, and makes the routes of each."""

    def __init__(self, engine: Engine, telemetry: Telemetry) -> None:
        self._engine, self._telemetry = engine, telemetry
        self._workflows = Workflows(engine)

    def routes(self, roles: list[str], keys: Keys | None, is_public: bool) -> Routes:
        engine, settings = self._engine, self._engine.settings
        is_mms = settings.profile is Profile.MMS
        in_detail = settings.debug_errors or not is_public
        is_private = "inference" in roles and not is_public  # the socket that only the server's user can open
        trusts_loopback = not keys and settings.management_address.is_loopback
        routes: list[Route] = []
        if "inference" in roles:
            routes += probe_routes(engine, keys) + sagemaker_routes(engine)
        if "management" in roles:
            management = (MmsManagement if is_mms else Management)(engine, in_detail)
            routes += model_routes(management, keys) + (token_routes(management, keys) if keys else [])
            routes += [] if is_mms else rollout_routes(management, keys)
            if in_detail:
                routes += operator_routes(engine, keys) + dashboard_routes(engine, self._telemetry, keys)
        if "metrics" in roles:
            routes += metrics_routes(engine, self._telemetry)
        if not is_mms:
            routes += kserve_routes(engine, keys, roles) + workflow_routes(self._workflows, keys, roles)
        find_target = with_predict_route(mms_target if is_mms else torchserve_target, settings.vertex_predict_route)
        find_target = find_target if "inference" in roles else no_target
        if "inference" in roles:
            routes += docs_routes(engine, keys, routes, find_target)
        return Routes(
            with_description(engine, routes, find_target),
            find_target,
            is_public,
            describe_mms_error if is_mms else describe_error,
            ManagementGuard(settings).check if "management" in roles else lambda scope: None,
            InferenceGuard.where_needed(settings) if "inference" in roles else None,
            checks_users="management" in roles and not is_private and trusts_loopback,
            own_limits=(TRIALS,) if "management" in roles and in_detail else (),
        )

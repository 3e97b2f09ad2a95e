"""Every route, the busiest first, because the router tries them in order."""

from rollstitch.server import (
    chat_routes,
    completion_routes,
    evidence_routes,
    health_routes,
    page_routes,
    rollout_routes,
)

ROUTES = [
    *rollout_routes.routes,
    *completion_routes.routes,
    *chat_routes.routes,
    *evidence_routes.routes,
    *page_routes.routes,
    *health_routes.routes,
]

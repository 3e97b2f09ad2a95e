"""Every route, the busiest first, because the router tries them in order."""

from rollstitch.chat import routes as chat
from rollstitch.evidence import routes as evidence
from rollstitch.server.routes import completions, health, page, rollouts

ROUTES = [*rollouts.routes, *completions.routes, *chat.routes, *evidence.routes, *page.routes, *health.routes]

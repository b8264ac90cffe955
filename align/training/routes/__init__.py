"""One module for each value of `front.route`. A new route implements `Route` and joins `ROUTES`."""

from collections.abc import Callable

import torch

from align.config.schema import Config
from align.models.policy import Policy
from align.training.routes.grid import GridRoute
from align.training.routes.hyper import HyperRoute
from align.training.routes.interface import Route

ROUTES: dict[str, Callable[[Config, Policy], Route]] = {"grid": GridRoute, "hyper": HyperRoute}


def create_route(config: Config, policy: Policy) -> Route:
    """Return the route that `front.route` names, with its weights initialized from `seed`."""
    with torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(config.seed)
        return ROUTES[config.front.route](config, policy)

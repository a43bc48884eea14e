"""The daemon's HTTP listeners: pages, event streams, metrics and the dashboard. All of it is read-only."""

from materializer.web.addresses import check_addresses
from materializer.web.listeners import serving

__all__ = ["check_addresses", "serving"]

"""An event hub on loopback, with enough of AMQP 1.0 for the real `azure-eventhub` client.

Read `log` (its events), then `server`, `connection`, `service` and `amqp`.
"""

from lakehouse_sandbox.hub.log import Hub
from lakehouse_sandbox.hub.server import serve_hub

__all__ = ["Hub", "serve_hub"]

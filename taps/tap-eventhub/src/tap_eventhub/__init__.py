"""A Singer tap for Azure Event Hubs. A package that adds a body format needs only the names listed here.

`tap` takes events from `hub`, has `rows` turn each into rows with the help of `bodies`, and checkpoints.
"""

from tap_eventhub.bodies.formats import BodyFormat, UndecodableError

__all__ = ["BodyFormat", "UndecodableError"]

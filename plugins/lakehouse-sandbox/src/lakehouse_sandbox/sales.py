"""Made-up sales, sent to a hub by the real producer."""

import json
import random
import uuid
from datetime import UTC, datetime, timedelta

from azure.eventhub import EventData, EventHubProducerClient

from lakehouse_sandbox.api import products

SALES = 500
_STORES = ("Leeds", "Lyon", "Porto", "Turin", "Utrecht")


def send_sales(connection_string: str, count: int = SALES) -> None:
    """Each sale is one JSON event, keyed by its store. A till reports it up to a minute late."""
    rng, catalogue, now = random.Random(1), products(), datetime.now(UTC)
    by_store: dict[str, list[EventData]] = {}
    for _ in range(count):
        store, product = rng.choice(_STORES), rng.choice(catalogue)
        sale = {
            "sale_id": str(uuid.uuid4()),
            "store": store,
            "product_id": product["id"],
            "quantity": rng.randint(1, 4),
            "unit_price": product["price"],
            "sold_at": (now - timedelta(seconds=rng.uniform(0, 60))).isoformat(timespec="milliseconds"),
        }
        event = EventData(json.dumps(sale))
        event.properties = {"till": rng.randint(1, 3)}
        by_store.setdefault(store, []).append(event)
    with EventHubProducerClient.from_connection_string(connection_string) as producer:
        for store, events in by_store.items():
            for start in range(0, len(events), 1000):
                producer.send_batch([*events[start : start + 1000]], partition_key=store)

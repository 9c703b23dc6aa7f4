"""A small shop's API, with `/products` and `/orders`. Both page with `count`, `next` and `results`.

`/orders` also takes `updated_since`, and `POST /orders/<id>/ship` changes an order, so it can be loaded incrementally.
"""

import random
from datetime import UTC, datetime, timedelta
from typing import Any
from urllib.parse import urlencode

from lakehouse_sandbox.server import App, Reply, Request

PRODUCTS = 1281
ORDERS = 250
MAX_PAGE = 100

_MATERIALS = ("Oak", "Steel", "Linen", "Copper", "Walnut", "Glass", "Wool")
_THINGS = {"lamp": "lighting", "stool": "furniture", "tray": "kitchen", "shelf": "furniture", "vase": "decor"}


def products(count: int = PRODUCTS) -> list[dict[str, Any]]:
    """The same made-up rows on each call."""
    rng = random.Random(1)
    rows = []
    for number in range(1, count + 1):
        thing = rng.choice(list(_THINGS))
        rows.append(
            {
                "id": number,
                "name": f"{rng.choice(_MATERIALS)} {thing}",
                "category": _THINGS[thing],
                "price": rng.randrange(199, 49999) / 100,
                "in_stock": rng.random() < 0.9,
            }
        )
    return rows


def shop() -> App:
    catalogue, opened = products(), datetime(2026, 1, 1, tzinfo=UTC)
    orders: list[dict[str, Any]] = [
        {"id": number, "status": "open", "updated_at": (opened + timedelta(hours=number)).isoformat()}
        for number in range(1, ORDERS + 1)
    ]

    def respond(request: Request) -> Reply:
        match request.method, request.path.strip("/").split("/"):
            case _, ["products"]:
                return _page(request, catalogue)
            case _, ["orders"]:
                since = request.params.get("updated_since", "")  # ISO 8601 times in UTC sort as text
                return _page(request, [order for order in orders if order["updated_at"] >= since])
            case "POST", ["orders", number, "ship"] if number.isdecimal() and 1 <= int(number) <= ORDERS:
                order = orders[int(number) - 1]
                order.update(status="shipped", updated_at=datetime.now(UTC).isoformat(timespec="seconds"))
                return Reply(order)
        return Reply({"detail": "Not found. Try /products or /orders."}, 404)

    return respond


def _page(request: Request, rows: list[dict[str, Any]]) -> Reply:
    """Like many real APIs, this caps `limit` without saying so."""
    offset, limit = request.params.get("offset", "0"), request.params.get("limit", "20")
    if not (offset.isdecimal() and limit.isdecimal()):
        return Reply({"detail": "offset and limit must be whole numbers."}, 400)
    start, size = int(offset), max(1, min(int(limit), MAX_PAGE))
    link = f"{request.origin}{request.path}?{urlencode(request.params | {'offset': start + size, 'limit': size})}"
    following = link if start + size < len(rows) else None
    return Reply({"count": len(rows), "next": following, "results": rows[start : start + size]})

"""A small shop's API: `/products`, with `count`, `next` and `results`, and a silent cap on `limit`."""

import random
from typing import Any

from lakehouse_sandbox.server import App, Reply, Request

PRODUCTS = 1281
MAX_PAGE = 100

_MATERIALS = ("Oak", "Steel", "Linen", "Copper", "Walnut", "Glass", "Wool")
_THINGS = {"lamp": "lighting", "stool": "furniture", "tray": "kitchen", "shelf": "furniture", "vase": "decor"}


def products(count: int = PRODUCTS) -> list[dict[str, Any]]:
    """The same made-up rows on each call."""
    chance = random.Random(1)
    rows = []
    for number in range(1, count + 1):
        thing = chance.choice(list(_THINGS))
        rows.append(
            {
                "id": number,
                "name": f"{chance.choice(_MATERIALS)} {thing}",
                "category": _THINGS[thing],
                "price": chance.randrange(199, 49999) / 100,
                "in_stock": chance.random() < 0.9,
            }
        )
    return rows


def shop() -> App:
    rows = products()

    def answer(request: Request) -> Reply:
        if request.path.rstrip("/") != "/products":
            return Reply({"detail": "Not found. Try /products."}, 404)
        offset, limit = request.params.get("offset", "0"), request.params.get("limit", "20")
        if not (offset.isdecimal() and limit.isdecimal()):
            return Reply({"detail": "offset and limit must be whole numbers."}, 400)
        start, size = int(offset), max(1, min(int(limit), MAX_PAGE))
        link = f"{request.origin}/products?offset={start + size}&limit={size}"
        following = link if start + size < len(rows) else None
        return Reply({"count": len(rows), "next": following, "results": rows[start : start + size]})

    return answer

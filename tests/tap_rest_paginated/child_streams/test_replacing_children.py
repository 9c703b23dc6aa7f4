"""Under an incremental parent, the children of each parent that is read again are replaced as a set."""

import pytest

from lakehouse_sandbox.server import Reply
from tests.support.programs import json_file

ORDERS = {"name": "orders", "primary_keys": ["id"], "replication_key": "at", "replication_param": "since"}
ORDERS["lookback_seconds"] = 0
LINES = {"name": "lines", "parent": "orders", "path": "orders/{id}/lines", "primary_keys": ["id"]}
NOTES = {"name": "notes", "parent": "lines", "path": "lines/{id}/notes", "primary_keys": ["id"]}


class Shop:
    """Orders have lines, two to a page. A line has one note, and names a product that other lines share."""

    def __init__(self):
        self.lines = {1: [11, 12, 13], 2: [21], 3: [31, 32], 4: [41]}
        self.times = dict.fromkeys(self.lines, 1)
        self.before = lambda _: None

    def change(self, order, lines):
        self.lines[order], self.times[order] = lines, max(self.times.values()) + 1

    def __call__(self, request):
        if reply := self.before(request):
            return reply
        match request.path.split("/")[1:]:
            case ["orders"]:
                since = int(request.params.get("since", 0))
                return Reply([{"id": n, "at": at, "status": "open"} for n, at in self.times.items() if at > since])
            case ["orders", order, "lines"]:
                if (lines := self.lines[int(order)]) is None:
                    return Reply({}, 404)
                at = int(request.params.get("at", 0))
                rows = [{"id": line, "product": line % 10} for line in lines[at : at + 2]]
                return Reply({"data": rows, "next": f"?at={at + 2}" if at + 2 < len(lines) else None})
            case [*_, line, "notes"]:
                return Reply([{"id": int(line)}])
            case ["products", product]:
                return Reply([{"id": int(product)}])


@pytest.fixture
def shop():
    return Shop()


@pytest.fixture
def sync(tap, host, lakehouse, tmp_path, shop):
    url, states = host(shop), [{}]

    def run(*children, **settings):
        args = ["--state", json_file(tmp_path, states[-1])]
        loaded = lakehouse.load(tap.run(url, streams=[ORDERS, *children], args=args, **settings).out)
        states.extend(loaded.messages[-1:])
        return loaded

    return run


def test_deleted_children_and_their_children_go_and_other_parents_keep_theirs(shop, sync, lakehouse, tmp_path):
    lines = LINES | {"skip_missing": True}
    streams = [
        lines,
        lines | {"name": "renamed", "parent_fields": {"order": "id", "status": "status"}},
        lines | {"name": "coarse", "parent_fields": {"status": "status"}},
        lines | {"name": "uncopied", "parent_fields": {}},
        lines | {"name": "under_cap", "max_pages": 5},
        NOTES,
        NOTES | {"name": "nested", "path": "orders/{orders_id}/lines/{id}/notes"},
        NOTES | {"name": "of_uncopied", "parent": "uncopied"},
        NOTES | {"name": "of_notes", "parent": "notes"},
    ]
    products = {"name": "products", "parent": "lines", "path": "products/{product}", "primary_keys": ["id"]}
    settings = {"max_concurrency": 3, "raw_uri": str(tmp_path / "raw")}

    def check(expected):
        assert {one["name"]: lakehouse.ids(one["name"]) for one in streams} == {
            one["name"]: expected for one in streams
        }
        assert lakehouse.ids("products") == [1, 2, 3, 4]  # other orders may still name them

    sync(*streams, products, **settings).ok()
    shop.change(1, [12, 14])
    shop.change(2, [])
    shop.change(4, None)
    sync(*streams, products, **settings).ok()
    check([12, 14, 31, 32])
    assert [one["name"] for one in streams if "_parent_key" in lakehouse.types(one["name"])] == [
        *("coarse", "uncopied", "notes", "of_uncopied", "of_notes")
    ]
    kept = max(tmp_path.glob("raw/orders/*/*")).name
    shop.change(1, [])
    sync(*streams, products, **settings).ok()
    check([31, 32])
    sync(*streams, products, **settings, replay=kept).ok()
    check([12, 14, 31, 32])


def test_parent_that_comes_again_in_one_run_keeps_only_its_last_children(shop, sync, lakehouse):
    def orders(request):
        if request.path == "/orders":
            passes.append(request)
            if len(passes) == 3:  # a counter's pages are read twice
                shop.lines[1] = [12]
            first = {"data": [{"id": 1, "at": 1 if len(passes) < 3 else 3}], "next": "?p=2"}
            return Reply({"data": [{"id": 2, "at": 4}], "next": None} if "p" in request.params else first)

    passes, shop.before = [], orders
    sync(LINES, NOTES).ok()
    assert (lakehouse.ids("lines"), lakehouse.ids("notes")) == ([12, 21], [12, 21])


def test_children_that_a_cap_cuts_short_replace_nothing(shop, sync, lakehouse):
    sync(LINES, NOTES).ok()
    shop.change(1, [11, 12, 13])
    shop.change(3, [32])
    sync(LINES | {"max_pages": 1}, NOTES)
    assert {11, 12, 13, 21, 32, 41} <= set(lakehouse.ids("lines")) & set(lakehouse.ids("notes"))


def test_failure_among_the_grandchildren_deletes_no_row_that_the_api_has(shop, sync, lakehouse):
    def failing(request):
        if request.path == "/orders":  # the first page's children give each stream its schema
            order, link = (1, None) if "p" in request.params else (3, "?p=2")
            return Reply({"data": [{"id": order, "at": 9}], "next": link})
        return request.path == "/lines/12/notes" and Reply({}, 403)

    streams = LINES, NOTES, LINES | {"name": "sibling"}
    sync(*streams).ok()
    before = {one["name"]: lakehouse.ids(one["name"]) for one in streams}
    shop.before = failing
    sync(*streams).failed("403")
    assert {name: lakehouse.ids(name) for name in before} == before

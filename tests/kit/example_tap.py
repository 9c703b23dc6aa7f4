"""A tap as a contributor would write it: it yields the records in its config, and may fail on the way."""

import sys
import time
from typing import Any

from lakehouse_kit import LakehouseStream, LakehouseTap, Secret, Settings


class ExampleSettings(Settings, frozen=True, kw_only=True):
    blocks: dict[str, list[Any]]
    password: Secret | None = None
    replication_key: str | None = None
    is_sorted: bool = False
    source_rows: int | None = None
    schema: dict[str, Any] | None = None


class ExampleStream(LakehouseStream):
    primary_keys = ("id",)

    @property
    def is_sorted(self):
        return self.tap.settings.is_sorted

    def get_blocks(self):
        self.logger.info("Resuming from %r with %s", self.bookmark, self.tap.settings.password)
        self.source_rows = self.tap.settings.source_rows
        for block in self.tap.settings.blocks[self.name]:
            if block == "fail":
                raise OSError(f"login with\n{self.tap.settings.password} refused")
            if block == "hang":
                print("hanging", file=sys.stderr, flush=True)
                time.sleep(600)
            while block == "flood":
                yield [{"id": 1, "text": "x" * 1000}] * 500
            yield block


class ExampleTap(LakehouseTap[ExampleSettings]):
    name = "tap-example"
    settings_class = ExampleSettings

    def discover_streams(self):
        streams = [ExampleStream(self, self.settings.schema, name) for name in self.settings.blocks]
        for stream in streams:
            stream.replication_key = self.settings.replication_key
        return streams


if __name__ == "__main__":
    ExampleTap.cli()

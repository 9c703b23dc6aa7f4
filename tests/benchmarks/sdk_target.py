"""The peer: a Delta target as singer-sdk's own guide would have it, with the SDK's defaults and validation."""

import pyarrow as pa
from deltalake import write_deltalake
from singer_sdk import Target
from singer_sdk.sinks import BatchSink


def arrow_type(field):
    if field.get("format") == "date-time":
        return pa.timestamp("us", "UTC")
    return {"string": pa.string(), "integer": pa.int64(), "number": pa.decimal128(10, 2)}[field["type"][0]]


class DeltaSink(BatchSink):
    def process_batch(self, context):
        schema = pa.schema({name: arrow_type(field) for name, field in self.schema["properties"].items()})
        table = f"{self.config['uri']}/Tables/{self.stream_name}"
        write_deltalake(table, pa.Table.from_pylist(context["records"], schema), mode="append")


class StockTarget(Target):
    name = "target-stock"
    default_sink_class = DeltaSink


StockTarget.cli()

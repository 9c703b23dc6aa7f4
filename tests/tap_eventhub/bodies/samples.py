"""Settings and bodies for tests that decode events in process."""

import io

import fastavro

HUB = {"connection_string": "Endpoint=sb://shop.example/;SharedAccessKeyName=n;SharedAccessKey=unused;EntityPath=sales"}


def avro(records, codec="null", **types):
    fields = [{"name": name, "type": kind} for name, kind in (types or {"id": "long"}).items()]
    file = io.BytesIO()
    fastavro.writer(file, {"type": "record", "name": "Sale", "fields": fields}, records, codec, sync_interval=1)
    return file.getvalue()

"""Reads Avro events that name their schema by its id in a registry.

An event is undecodable only if it is at fault itself. Whatever may be the registry's fault, or the settings', ends the
run, since every event would otherwise go to the undecodable table.
"""

import io
import re
from collections import Counter
from functools import cached_property
from typing import TYPE_CHECKING, Literal, NamedTuple

from lakehouse_kit import ConnectorError, ErrorKind, LogStream, Record, excerpt
from tap_eventhub.bodies.avro_schemas import VALUE_COLUMN, AvroSchema
from tap_eventhub.bodies.formats import UndecodableError
from tap_eventhub.events import Event, json_safe
from tap_eventhub.settings import TapSettings

if TYPE_CHECKING:
    from tap_eventhub.registry.clients import AzureClient, ConfluentClient

#: If this many events do not fit a schema and none has, the registry may have another schema under that id.
MAX_MISFITS = 10
_AZURE_TYPE = "avro/binary+"
_AZURE_ID = re.compile(r"[0-9A-Za-z_-]{1,64}")
_CONFLUENT_PREFIX_BYTES = 5  # a zero, and the id in four bytes
_FRAMING = {"azure": "a content type of Azure's Schema Registry", "confluent": "Confluent's framing"}


class Frame(NamedTuple):
    registry: Literal["azure", "confluent"]
    schema_id: str
    start: int  # of the Avro in the body


def frame_of(event: Event) -> Frame | None:
    """A Kafka client has no content type, and sends a header of that name."""
    content_type = event.system_properties.get("content_type") or event.properties.get("content-type")
    if isinstance(content_type, str) and content_type[: len(_AZURE_TYPE)].lower() == _AZURE_TYPE:
        return Frame("azure", content_type[len(_AZURE_TYPE) :].strip(), 0)
    if event.body[0] == 0 and len(event.body) >= _CONFLUENT_PREFIX_BYTES:
        return Frame("confluent", str(int.from_bytes(event.body[1:_CONFLUENT_PREFIX_BYTES])), _CONFLUENT_PREFIX_BYTES)
    return None


class RegistryAvro:
    """Fetches each schema once, when the first event names it."""

    def __init__(self, settings: TapSettings, stream: LogStream) -> None:
        self._settings, self._stream, self._registry = settings, stream, settings.registry
        self._kind = self._registry and self._registry.__struct_config__.tag
        self._accepted = {str(one).strip() for one in self._registry.undecodable_ids} if self._registry else set()
        self._schemas: dict[str, AvroSchema | str] = {}  # or why the id has none
        self._has_fitted: set[str] = set()
        self._misfits = Counter[str]()

    def record(self, event: Event) -> Record | None:
        """Return the event's record, or None if the event names no schema."""
        if not (frame := frame_of(event)):
            return None
        if frame.registry != self._kind:
            self._refuse_other_framing(frame)
        schema_id = frame.schema_id
        if (schema := self._schemas.get(schema_id)) is None:
            if not _AZURE_ID.fullmatch(schema_id):
                raise UndecodableError("its content type has no valid schema id.")
            schema = self._schemas[schema_id] = self._fetch(schema_id)
        if isinstance(schema, str):
            raise UndecodableError(schema)
        if schema.is_bytes and frame.registry == "confluent":  # whose serializers write them with no length
            return {VALUE_COLUMN: json_safe(event.body[frame.start :])}
        file = io.BytesIO(event.body)
        file.seek(frame.start)
        try:
            record = schema.read(file)
        except UndecodableError:
            raise
        except OverflowError:
            raise self._misfit(schema_id, "a date or a time is outside the years 1 to 9999") from None
        except Exception as error:  # its text may quote a value that a stream map masks
            raise self._misfit(schema_id, type(error).__name__) from None
        if file.tell() != len(event.body):
            raise self._misfit(schema_id, "bytes are left over")
        self._has_fitted.add(schema_id)
        return record

    def _refuse_other_framing(self, frame: Frame) -> None:
        """Any damaged body may start with a zero, so it takes several to show that the settings are wrong."""
        self._misfits[frame.registry] += 1
        problem, remedy = f"has {_FRAMING[frame.registry]}.", f"Set schema_registry, with type: {frame.registry}."
        is_sure = frame.registry == "azure" or self._misfits[frame.registry] >= MAX_MISFITS
        if is_sure and not (self._has_fitted or frame.schema_id in self._accepted):
            raise ConnectorError(f"an event {problem}", remedy, kind=ErrorKind.CONFIGURATION)
        raise UndecodableError(f"it {problem} {remedy}")

    @cached_property
    def _client(self) -> "AzureClient | ConfluentClient":
        from tap_eventhub.registry.clients import client_for

        assert self._registry
        return client_for(self._registry, self._settings, self._stream)

    def _fetch(self, schema_id: str) -> AvroSchema | str:
        from tap_eventhub.registry.clients import NotAvroError
        from tap_eventhub.registry.http import NotFoundError

        try:
            return AvroSchema(self._client.schemas(schema_id))
        except ConnectorError:
            raise
        except UndecodableError as error:
            return str(error)
        except NotFoundError as error:
            problem, detail = f"does not know the schema {schema_id}", f" (it {error})"
        except NotAvroError:
            problem, detail = f"has a schema under the id {schema_id} that is not Avro", ""
        except Exception as error:
            problem, detail = f"has no valid Avro schema under the id {schema_id}", f" ({excerpt(repr(error))})"
        if schema_id not in self._accepted:
            raise ConnectorError(
                f"the schema registry {self._client.http.url} {problem}{detail}.",
                _remedy(schema_id),
                kind=ErrorKind.CONFIGURATION,
            )
        return f"the schema registry {problem}."

    def _misfit(self, schema_id: str, why: str) -> Exception:
        self._misfits[schema_id] += 1
        if self._misfits[schema_id] >= MAX_MISFITS and schema_id not in self._has_fitted | self._accepted:
            cause = f"{MAX_MISFITS} events do not fit the schema {schema_id} of {self._client.http.url}, and none does."
            return ConnectorError(cause, _remedy(schema_id), kind=ErrorKind.CONFIGURATION)
        return UndecodableError(f"it does not fit the Avro schema {schema_id} ({why}).")


def _remedy(schema_id: str) -> str:
    return (
        "Check that schema_registry is the one that the senders use. If it is, add "
        f'"{schema_id}" to schema_registry.undecodable_ids, and those events are kept as undecodable.'
    )

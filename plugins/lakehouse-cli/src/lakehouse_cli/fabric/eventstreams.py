"""Converts each route from an event hub to a lakehouse table in an Eventstream to a follower of tap-eventhub."""

import math
from collections.abc import Iterator

from msgspec import Struct

from lakehouse_cli.fabric import sinks
from lakehouse_cli.fabric.json_values import Json, only_set, part, parts
from lakehouse_cli.fabric.loads import Load, Source, Tap, UnsupportedError
from lakehouse_cli.project.variables import slug

TAP = Tap("tap-eventhub", ("eventhub_name", "consumer_group", "follow"), ("connection_string",))
MAX_ROUTES = 1000

_HUBS = ("AzureEventHub", "AzureEventHubExtended", "AzureIoTHub")
_PASSING = ("DefaultStream", "DerivedStream", "Union")
_DELIMITERS = {"Comma": ",", "Semicolon": ";", "Tab": "\t", "Space": " ", "VerticalBar": "|", "Pipe": "|"}
_COMPARISONS = {"Equals": "==", "NotEquals": "!=", "GreaterThan": ">", "LessThan": "<"}
_COMPARISONS |= {"GreaterThanOrEquals": ">=", "LessThanOrEquals": "<="}
# The columns that an Eventstream adds to each event, as stream maps read them.
_SYSTEM_COLUMNS = {"EventEnqueuedUtcTime": "_eh_enqueued_time", "PartitionId": "_eh_partition_id"}
_PROCESSED = "EventProcessedUtcTime"
_KEEP = "Keep it in Fabric, or load the plain events and do that in SQL."


class Route(Struct, frozen=True):
    """The nodes that an event passes, from its source to its destination."""

    nodes: tuple[Json, ...]
    sources: tuple[str, ...]  # of all routes to the same destination

    @property
    def label(self) -> str:
        return f"{self.nodes[0].get('name')} to {self.nodes[-1].get('name')}"


def routes(eventstream: Json) -> Iterator[Route]:
    kinds = ("sources", "streams", "operators")
    by_name = {str(node.get("name")): node for kind in kinds for node in parts(eventstream.get(kind))}
    for destination in parts(eventstream.get("destinations")):
        paths, complete = list[tuple[Json, ...]]([(destination,)]), list[tuple[Json, ...]]()
        for number, path in enumerate(paths):
            inputs = [by_name.get(str(one.get("name"))) for one in parts(path[0].get("inputNodes"))]
            if number > MAX_ROUTES:  # as in a circle. The destination alone is then refused
                complete = [(destination,)]
                break
            paths += [(node, *path) for node in inputs if node and len(paths) <= MAX_ROUTES + 1]
            complete += [] if any(inputs) else [path]
        sources = tuple(str(path[0].get("name")) for path in complete)
        yield from (Route(path, sources) for path in complete)


def load(route: Route, needs: dict[str, str], warnings: list[str]) -> Load:
    hub, last = route.nodes[0], route.nodes[-1]
    if last.get("type") != "Lakehouse":
        raise UnsupportedError(f"its destination ({last.get('type')}) is no lakehouse", "Keep it in Fabric.")
    if hub.get("type") not in _HUBS:
        remedy = "Add a custom endpoint as a destination in Fabric, and read that with tap-eventhub."
        raise UnsupportedError(f"its source ({hub.get('type')}) is neither an event hub nor an IoT Hub", remedy)
    properties, table = part(hub, "properties"), part(last, "properties")
    name = str(table.get("deltaTable") or "")
    if route.sources.count(str(hub.get("name"))) > 1:
        raise UnsupportedError("its events reach the table by several routes", _KEEP)
    if name and len(route.sources) > 1:
        name += f"_{hub.get('name')}"
        warnings.append(f"A table holds the events of one hub, so this one's go to {name}.")
    lakehouse = sinks.note_lakehouse(table.get("workspaceId"), str(table.get("itemId") or ""), warnings)
    destination = sinks.table(str(table.get("schema") or ""), name, lakehouse, warnings)
    stream = slug(name).replace("-", "_")
    config = {"stream_name": stream, "follow": True} | _body_settings(part(properties, "inputSerialization"))
    if (group := str(properties.get("consumerGroupName") or "$Default")) != "$Default":
        config["consumer_group"] = group
    stream_map = _Fields(warnings).after(route.nodes[1:-1])
    needs["connection_string"] = (
        f"the connection string, with EntityPath, of the connection {properties.get('dataConnectionId')}, "
        "which the export names only by its id"
    )
    warnings += [
        "Its job runs until you stop it, and starts at the hub's earliest event. Set start to begin later.",
        "While the Eventstream runs, give the tap a consumer_group of its own, and another table.",
        f"The table gets _eh_ columns in place of {', '.join(_SYSTEM_COLUMNS)} and {_PROCESSED}.",
    ]
    return Load(
        Source(TAP, stream, config, only_set({"stream_maps": stream_map and {stream: stream_map}})), destination
    )


def _body_settings(serialization: Json) -> Json:
    kind, properties = str(serialization.get("type") or "Json").lower(), part(serialization, "properties")
    if kind not in ("json", "csv", "avro"):
        raise UnsupportedError(f"its events are in the format {kind}", "Import it as JSON, and then set body_format.")
    settings: Json = {} if kind == "json" else {"body_format": kind}
    delimiter = str(properties.get("fieldDelimiter") or properties.get("delimiter") or "")
    if kind == "csv" and len(delimiter := _DELIMITERS.get(delimiter, delimiter)) == 1 and delimiter not in '"\r\n':
        settings["csv_delimiter"] = delimiter
    return settings


class _Fields:
    """Follows the operators of a route, and writes the one stream map that does the same."""

    def __init__(self, warnings: list[str]) -> None:
        self._warnings = warnings
        self._columns: dict[str, str] | None = None  # each column's expression, once an operator has chosen some

    def after(self, nodes: tuple[Json, ...]) -> Json:
        conditions = list[str]()
        for node in nodes:
            kind, properties = node.get("type"), part(node, "properties")
            if kind == "Filter":
                conditions += map(self._condition, parts(properties.get("conditions")))
                self._warnings.append(f"Its operator {node.get('name')} is the stream map's __filter__.")
            elif kind == "ManageFields":
                self._columns = self._chosen(parts(properties.get("columns")))
            elif kind not in _PASSING:
                raise UnsupportedError(f"no stream map can do what its {kind} operator does", _KEEP)
        columns = {} if self._columns is None else self._columns | {"__else__": "__NULL__"}
        return only_set({"__filter__": " and ".join(conditions)}) | columns

    def _chosen(self, columns: list[Json]) -> dict[str, str]:
        chosen, lost, cast = dict[str, str](), list[str](), list[str]()
        for column in columns:
            name, kind = str(column.get("alias") or ""), column.get("type")
            is_usable = kind in ("Rename", "Cast") and name and "." not in name and not name.startswith(("__", "_eh_"))
            if is_usable and (expression := self._value(part(column, "properties", "column"))):
                chosen[name] = expression
                cast += [name] if kind == "Cast" else []
            else:
                lost.append(name)
        if lost:
            self._warnings.append(f"The table lacks the columns {', '.join(lost)}. Add them to the stream map.")
        if cast:
            self._warnings.append(f"These keep the events' types: {', '.join(cast)}. To cast them, set column_types.")
        return chosen

    def _value(self, column: Json) -> str | None:
        name = str(column.get("columnName"))
        if self._columns is not None:
            expression = self._columns.get(name)
        else:
            expression = None if name == _PROCESSED else _SYSTEM_COLUMNS.get(name, f"record.get({name!r})")
        for segment in parts(column.get("columnPathSegments")):
            is_field = expression and isinstance(segment.get("field"), str) and len(expression) < 1000
            expression = f"({expression} or {{}}).get({segment['field']!r})" if is_field else None
        return None if column.get("columnPath") else expression

    def _condition(self, condition: Json) -> str:
        """As in SQL, a null passes no comparison."""
        field, test = self._value(part(condition, "column")), str(condition.get("operatorType"))
        kind, value = (str(part(condition, "value").get(key)) for key in ("dataType", "value"))
        if field and not only_set(condition).keys() - {"column", "operatorType", "value"}:
            if test in ("IsNull", "IsNotNull"):
                return f"{field} {'is' if test == 'IsNull' else 'is not'} None"
            if test in _COMPARISONS and kind.startswith("Nvarchar"):
                return f"{field} is not None and str({field}) {_COMPARISONS[test]} {value!r}"
            if test in _COMPARISONS and kind in ("BigInt", "Float") and abs(number := _number(value)) < 2**53:
                return f"{field} is not None and float({field}) {_COMPARISONS[test]} {number!r}"
        remedy = "Remove the operator, import it again, and write the stream map's __filter__."
        raise UnsupportedError("its Filter has a condition that is not converted", remedy)


def _number(text: str) -> float:
    try:
        return float(text)
    except ValueError:
        return math.nan

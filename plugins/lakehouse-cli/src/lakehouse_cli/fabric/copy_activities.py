"""Converts one Copy activity, and says how its output would differ from Fabric's."""

import re
from itertools import count

from msgspec.structs import replace

from lakehouse_cli.fabric import sinks
from lakehouse_cli.fabric.loads import Load, UnsupportedError
from lakehouse_cli.fabric.pipelines.activities import Pipeline, Step
from lakehouse_cli.fabric.pipelines.copies import Copy
from lakehouse_cli.fabric.pipelines.sql import dialect_of
from lakehouse_cli.fabric.secrets import Secrets
from lakehouse_cli.fabric.sources import rest
from lakehouse_cli.fabric.sources.databases import Database
from lakehouse_cli.project.variables import slug

_CHOOSES_ROWS = re.compile(r"query|filter|procedure|where|paginat|body", re.IGNORECASE)


def load(copy: Copy, step: Step, pipeline: Pipeline, plugin: str, streams: set[str], connections: Secrets) -> Load:
    """A stream that needs a name gets the `plugin`'s, or in a loop its table's. `streams` has those that are taken."""
    dialect = dialect_of(copy.source_type)
    if not (dialect or rest.is_http(copy)):
        raise UnsupportedError(f"no tap here reads its source ({copy.source_type})", "Keep it in Fabric.")
    destination = sinks.destination(copy, plugin.replace("-", "_"))
    if copy.source_type == "DelimitedTextSource":  # in Fabric, a column is text unless the mapping says otherwise
        destination = replace(destination, settings=destination.settings | {"infer_dates": False})
    wanted = (slug(destination.name) if step.item or pipeline.is_copy_job else plugin).replace("-", "_")
    name = next(one for number in count(1) if (one := wanted + f"_{number}" * (number > 1)) not in streams)
    streams.add(name)
    if not dialect:
        found = Load(rest.source(copy, name), destination)
    elif step.tables:
        found = Database(copy, dialect, pipeline, connections).all_tables(step.tables, destination)
    else:
        found = Database(copy, dialect, pipeline, connections).one_table(name, destination)
    if found.source.stream != "*" and not destination.settings.keys() & {"table", "file"}:
        raise UnsupportedError("its destination table has no fixed name", "Give it one, and import it again.")
    if found.source.is_incremental:
        found = replace(found, destination=sinks.for_changes(found.destination, copy.warnings))
    _note_differences(copy, found)
    return found


def _note_differences(copy: Copy, load: Load) -> None:
    if added := copy.additional_columns:
        copy.warnings.append(
            f"Its additionalColumns are left out: {', '.join(added)}. See stream_maps and add_record_metadata."
        )
    unread = copy.unread_settings()
    if choosing := [name for name in unread if _CHOOSES_ROWS.search(name)]:
        raise UnsupportedError(f"its setting {choosing[0]} is not known, and may choose rows", "Use a plain query.")
    if unread:
        copy.warnings.append(f"Not carried over: {', '.join(unread)}.")
    if load.destination.method == "append-only":
        copy.warnings.append(
            "As in Fabric, a changed row is appended. To upsert it, set load_method: upsert and key_properties."
            if load.source.is_incremental
            else "As in Fabric, each run appends every row again. Drop load_method to replace them."
        )

"""Pipelines in the shapes that Fabric and Data Factory export."""


def expression(text):
    return {"value": text, "type": "Expression"}


def dataset(kind, **properties):
    return {"annotations": [], "type": kind, "schema": [], "typeProperties": properties}


def rest_source(url, **properties):
    resource = dataset("RestResource", relativeUrl=url) | {"externalReferences": {"connection": "0e1f"}}
    usual = {"httpRequestTimeout": "00:01:40", "requestInterval": "00.00:00:00.010", "requestMethod": "GET"}
    return {"type": "RestSource", **usual, "datasetSettings": resource, **properties}


def postgres_source(schema=None, table=None, **properties):
    settings = dataset("PostgreSqlTable", schema=schema, table=table)
    return {"type": "PostgreSqlSource", "datasetSettings": settings, **properties}


def table_sink(table, action="Overwrite", schema=None, **properties):
    settings = dataset("LakehouseTable", table=table, schema=schema)
    return {"type": "LakehouseTableSink", "tableActionOption": action, "datasetSettings": settings, **properties}


def file_sink(kind, folder, name, **properties):
    location = {"type": "LakehouseLocation", "folderPath": folder, "fileName": name}
    return {"type": f"{kind}Sink", "datasetSettings": dataset(kind, location=location, **properties)}


def mapping(source, sink, by="name", **typed):
    return {"source": {by: source}, "sink": {"name": sink, **typed}}


def activity(name, kind, after=None, condition="Succeeded", **properties):
    waits = [{"activity": after, "dependencyConditions": [condition]}] if after else []
    return {"name": name, "type": kind, "dependsOn": waits, "policy": {"retry": 0}, "typeProperties": properties}


def copy(name, source, sink, **properties):
    return activity(name, "Copy", source=source, sink=sink, enableStaging=False, **properties)


def pipeline(*activities, name="Nightly load", **parameters):
    declared = {key: {"type": "string", "defaultValue": value} for key, value in parameters.items()}
    return {"name": name, "properties": {"activities": list(activities), "parameters": declared}}


def factory(source, resource, service):
    """Data Factory's ARM template, where datasets and linked services stand apart."""

    def item(kind, name, properties):
        name = f"[concat(parameters('factoryName'), '/{name}')]"
        return {"name": name, "type": f"Microsoft.DataFactory/factories/{kind}", "properties": properties}

    def link(name):
        return {"linkedServiceName": {"referenceName": name, "type": "LinkedServiceReference"}}

    sink = table_sink("items")
    lake = sink.pop("datasetSettings")
    references = {
        "inputs": [{"referenceName": "in", "parameters": {"what": "items"}}],
        "outputs": [{"referenceName": "out"}],
    }
    return {
        "parameters": {"url": {"type": "string", "defaultValue": "https://api.example.com/v1"}},
        "resources": [
            item("pipelines", "adf", {"activities": [copy("Items", source, sink) | references]}),
            item("datasets", "in", resource | link("service") | {"parameters": {"what": {"type": "string"}}}),
            item("datasets", "out", lake | link("lake")),
            item("linkedServices", "service", {"type": "Any", "typeProperties": service}),
        ],
    }

"""Decides which fields may land, and in what form. No other folder makes that decision.

Start at `policy`, which joins the others: `selection` picks the fields, `stream_maps` transforms them,
`parent_columns` follows a child's link to its parent through a map, and `masks` tells the target what is hidden.

`catalog_edits` finds what the user has changed in the catalog. `overrides` applies the changes to schemas, with
`override_schemas` for one field's schema and `conversions` for its values.

`stream_maps` has the SDK work out a map's schema. To run the map quickly, `compiled_maps` applies `expressions` and
`flattening` to blocks of records, and `arrow_maps` applies `arrow_expressions` to Arrow batches.
"""

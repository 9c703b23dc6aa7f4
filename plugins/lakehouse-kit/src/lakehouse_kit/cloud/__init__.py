"""Signs in to Entra ID and reaches object stores, for every connector.

Read `entra` (the ways to sign in), `token_cache`, `storage_options`, `object_store` and `token_endpoint`.
`extras` imports their libraries, which are optional.
"""

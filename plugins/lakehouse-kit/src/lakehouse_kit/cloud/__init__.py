"""Signs in to Entra ID, and reaches object stores and Key Vault, for every connector.

Read `entra` (the ways to sign in), `token_cache`, `storage_options`, `object_store`, `token_endpoint` and `key_vault`.
`extras` imports their libraries, which are optional.
"""

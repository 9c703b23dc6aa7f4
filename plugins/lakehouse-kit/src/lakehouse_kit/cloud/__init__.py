"""Signs in to Entra ID and reaches object stores, for every connector.

Read `entra` (the ways to sign in), `token_cache`, `storage_options` and `object_store`. Their libraries are `extras`.
"""

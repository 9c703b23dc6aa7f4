"""The built-in authenticators, which `http/signing.py` asks for each request's credentials.

Read `authenticators` (fixed credentials), then `oauth` and `entra`, which request tokens.
"""

"""A Singer tap for PostgreSQL whose extracts are proven whole."""

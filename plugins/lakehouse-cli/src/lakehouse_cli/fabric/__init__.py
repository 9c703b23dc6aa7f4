"""Converts a Fabric pipeline to Meltano config. Read `exports`, `convert`, `copies`, then the sources and `sinks`."""

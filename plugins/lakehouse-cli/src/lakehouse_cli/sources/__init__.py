"""Reads a source outside a load: `ad_hoc` runs the tap, and `scratch` lands its rows in a temporary lakehouse."""

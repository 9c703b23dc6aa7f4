"""Turns an event's body into rows. The `decoder` picks one of the `formats`, and enforces the limits."""

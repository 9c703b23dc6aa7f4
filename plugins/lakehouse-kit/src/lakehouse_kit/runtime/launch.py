"""Starts a connector's executable. Process-wide settings are made here, so that no import has to make them."""

import gc
import os
from pkgutil import resolve_name


def launch(plugin: str, **click_options: object) -> None:
    """Import the tap or target class named `module:Class`, and run its command line."""
    # Arrow's allocator gives memory back at once, and the kernel would zero a huge page for each block.
    os.environ.setdefault("MIMALLOC_ALLOW_THP", "0")
    # What the imports create lives to the end, so looking for garbage in it, then and at exit, is lost time.
    gc.disable()
    plugin_class = resolve_name(plugin)
    gc.freeze()
    gc.enable()
    plugin_class.cli(**click_options)

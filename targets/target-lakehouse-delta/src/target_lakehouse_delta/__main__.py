"""The `target-lakehouse-delta` command."""

import gc
import logging
import os
import signal
import sys

_STOPS = (signal.SIGINT, signal.SIGTERM)


def main() -> None:
    early_signals: list[int] = []  # they wait until there is a run to stop and to audit
    for signum in _STOPS:
        signal.signal(signum, lambda received, _: early_signals.append(received))
    # Arrow's allocator gives memory back at once, and the kernel would zero a huge page for each block.
    os.environ.setdefault("MIMALLOC_ALLOW_THP", "0")
    # What the imports create lives to the end, so looking for garbage in it, then and at exit, is lost time.
    gc.disable()
    from lakehouse_kit.runtime.command import one_line_errors, read_config
    from target_lakehouse_delta import logger
    from target_lakehouse_delta.run import Run
    from target_lakehouse_delta.singer.chunks import Chunks
    from target_lakehouse_delta.startup import settings_for_run

    gc.freeze()
    gc.enable()
    # Importing singer-sdk takes as long as loading 300,000 rows, and a plain load uses none of it.
    if config_path := _plain_config_path():
        logging.basicConfig(level=logging.INFO, style="{", format="{asctime} | {levelname:8} | {name:30} | {message}")
        chunks = Chunks()
        for signum in _STOPS:
            signal.signal(signum, lambda received, _: chunks.stop(received))
        for early in early_signals:
            chunks.stop(early)
        with one_line_errors(logger):
            Run(settings_for_run(read_config(config_path))).load(chunks, sys.stdin)
    else:
        from target_lakehouse_delta.target import TargetLakehouseDelta

        TargetLakehouseDelta.cli(obj=early_signals)


def _plain_config_path() -> str | None:
    """The config file, if no other option and no variable asks for something of the SDK's."""
    has_log_settings = any(name.endswith(("LOGLEVEL", "SINGER_SDK_LOG_CONFIG")) for name in os.environ)
    match sys.argv[1:]:
        case ["--config", path] if path != "ENV" and not has_log_settings:
            return path
    return None


if __name__ == "__main__":
    main()

"""The `target-lakehouse-delta` command."""

import signal


def main() -> None:
    # The imports take most of a second. A signal in that time waits until there is a run to stop and to audit.
    early_signals: list[int] = []
    for signum in (signal.SIGINT, signal.SIGTERM):
        signal.signal(signum, lambda received, _: early_signals.append(received))
    from lakehouse_kit.runtime.launch import launch

    launch("target_lakehouse_delta.target:TargetLakehouseDelta", obj=early_signals)


if __name__ == "__main__":
    main()

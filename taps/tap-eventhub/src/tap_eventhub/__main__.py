"""The `tap-eventhub` command."""

from lakehouse_kit import launch


def main() -> None:
    launch("tap_eventhub.tap:TapEventhub")


if __name__ == "__main__":
    main()

"""The `tap-rest-paginated` command."""

from lakehouse_kit import launch


def main() -> None:
    launch("tap_rest_paginated.tap:TapRestPaginated")


if __name__ == "__main__":
    main()

"""The `tap-inventory-postgres` command."""

from lakehouse_kit import launch


def main() -> None:
    launch("tap_inventory_postgres.tap:TapInventoryPostgres")


if __name__ == "__main__":
    main()

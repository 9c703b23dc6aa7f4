"""The `target-lakehouse-delta` command."""

import gc


def main() -> None:
    # What the imports create lives to the end, so looking for garbage in it, then and at exit, is lost time.
    gc.disable()
    from target_lakehouse_delta.target import TargetLakehouseDelta

    gc.freeze()
    gc.enable()
    TargetLakehouseDelta.cli()


if __name__ == "__main__":
    main()

"""The remedies that several refusals share. Each is safe to follow, whatever the tap has really done."""

import json

from lakehouse_kit.config.meltano import extractor_name


def use_receipts() -> str:
    extractor = extractor_name()
    how = f"`lakehouse add-receipts {extractor}`" if extractor else "with-receipts TAP --config …"
    return f"Run the tap under with-receipts ({how}; see docs/other-taps.md)"


def stream_setting(stream: str, **settings: object) -> str:
    """Return the line to add to the target's config. It is valid in both YAML and JSON."""
    return f'"streams": {json.dumps({stream: settings}, ensure_ascii=False)}'

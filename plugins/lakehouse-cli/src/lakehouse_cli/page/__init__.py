"""The page that `lakehouse serve` shows. `app` has its routes, and `board` its data."""

"""Makes a project, and adds sources: `urls` reads one, `probe` tests it, and `entries` saves it."""

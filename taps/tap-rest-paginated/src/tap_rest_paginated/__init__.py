"""A Singer tap that reads every page of a JSON API, or fails."""

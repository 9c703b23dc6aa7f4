"""The status page. `app` has its routes, `board` its data, and `cards` what it says of each job."""

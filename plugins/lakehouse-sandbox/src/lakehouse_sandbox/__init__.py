"""Local sources for the demo, the tests and the benchmarks. They listen on loopback only. Start with `sources`."""

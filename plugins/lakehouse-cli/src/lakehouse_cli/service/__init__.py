"""`lakehouse service`. Start with `loop`. `scheduling` decides when a job runs, and `supervisor` acts on that."""

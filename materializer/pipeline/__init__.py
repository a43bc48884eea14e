"""Pure functions on aggregation pipelines."""

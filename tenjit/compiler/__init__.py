"""The pipeline from a `tj` graph to an artifact."""

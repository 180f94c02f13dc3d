"""PyTorch to `tj`: `capture` exports a call of a function, and `importer` reads the export."""

"""Takes a source to an executable, by way of the front ends, the passes and code generation.

Start with `driver`, which looks in the cache, and `pipeline`, which lists the passes.
"""

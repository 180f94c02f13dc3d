"""Rewrites from `tj` to `tj`, one a file. `tenjit.compiler.pipeline` puts them in order."""

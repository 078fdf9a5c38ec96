"""Tessera's Python tools. Each imports the packages that it needs only when it runs."""

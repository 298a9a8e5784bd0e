"""A whole model: its variants, and how a call finds one or traces another."""

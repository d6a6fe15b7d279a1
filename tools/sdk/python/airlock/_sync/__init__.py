# Code generated from airlock/_async/__init__.py by make-sync. DO NOT EDIT.
"""The calls themselves. They are written once, with async and await, and make-sync takes those out."""

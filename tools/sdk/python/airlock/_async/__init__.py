"""The calls themselves. They are written once, with async and await, and make-sync takes those out."""

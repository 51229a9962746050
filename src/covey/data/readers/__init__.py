"""Readers of each data format. Each yields `(where, row)`, in which `where` locates the row for error messages."""

"""Recognise a row by its shape, as plain text or as messages of one form."""

"""The tables in the results folder."""

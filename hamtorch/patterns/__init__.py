"""Patterns: their levels, their dtypes and the damage done to them."""

"""Memories of visible neurons alone."""

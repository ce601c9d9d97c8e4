"""Plumbing that every tier may use: checks, safe writes, progress and processes."""

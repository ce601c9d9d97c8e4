"""Whole models made sparse: converting, wiring, refitting and rewiring their layers."""

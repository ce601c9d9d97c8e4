"""Kept connections as lists, their rounding, and the engines that run them."""

"""The stages of `store`. Each is one file, and `plans.py` lists them in order."""

"""The kinds of memory, each in a folder of its own, and `store`, which chooses among them."""

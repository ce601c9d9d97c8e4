"""Training a whole network through its recall, on a list of its connections."""

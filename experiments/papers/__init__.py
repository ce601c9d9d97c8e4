"""The two papers' figures and tables, regenerated, with a verdict on each checkable claim."""

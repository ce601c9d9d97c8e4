"""What every circuit has, and the tools with which a circuit writes itself in a format."""

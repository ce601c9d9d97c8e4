"""What `store` is asked, and the stages that train a network, which `compare` runs too."""

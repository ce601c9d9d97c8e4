"""`store`: one call from patterns to a trained, pruned and verified memory."""

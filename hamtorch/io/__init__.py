"""Pattern files and saved memories."""

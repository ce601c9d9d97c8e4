"""`compare`: the same networks trained in several ways, with their logs, table and plot."""

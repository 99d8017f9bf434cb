"""Starting, following, finding and ending jobs."""

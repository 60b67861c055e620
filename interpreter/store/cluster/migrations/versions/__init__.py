"""One module for each revision. A rolling upgrade runs the previous release on the new tables."""

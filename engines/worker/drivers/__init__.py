"""One driver for each library. Importing a driver imports its library."""

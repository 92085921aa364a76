"""The optimizer classes, and one ``Backend`` for each place where weights can live. This level is common to both."""

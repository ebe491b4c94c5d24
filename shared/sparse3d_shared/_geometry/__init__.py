"""Site sets and the maps between them: integer planning, with no features."""

"""Running a model over a scene in pieces."""

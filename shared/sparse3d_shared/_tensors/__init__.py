"""The logic of both frameworks' tensor classes, and their stored form."""

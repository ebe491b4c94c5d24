"""Bases of the modules. A front end mixes each with its own module class."""

"""The `metal` backend: kernel source and launch planning, which each front end only dispatches."""

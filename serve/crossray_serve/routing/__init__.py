"""Routing of each request to the encoders of one release, and the state that says which release is active."""

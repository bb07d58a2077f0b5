"""The one way from a user's settings to a running workflow, for the command line and for Python alike."""

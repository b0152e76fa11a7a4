"""The user-facing interfaces: the REST API, the dashboard and the command line."""

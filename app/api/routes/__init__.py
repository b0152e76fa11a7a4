"""The REST routes, grouped by resource. Handlers parse the request and call service functions.

The `name` of a route is its OpenAPI operation id, and must not change when its handler is renamed.
The docstring of a handler is the description of its operation.
"""

"""Clusters users into communities, tracks their lineage and builds their profiles.

A cluster is a label from 0 to `cluster_count` - 1 within one build. It becomes a community when
`lineage` gives it a permanent id.
"""

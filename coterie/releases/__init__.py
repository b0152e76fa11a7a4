"""The file format of a release: its manifest, users table, embeddings, index and encoder."""

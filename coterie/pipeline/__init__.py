"""The stages that turn a snapshot into a release. They use files, and no database."""

"""The release: its files, its one builder, and how it stands to its parent."""

"""TabbyAPI's management routes, and gpuloom's own. They run in the API process."""

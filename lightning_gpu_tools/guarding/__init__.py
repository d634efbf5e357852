"""NaNGuard's member, and its parts."""

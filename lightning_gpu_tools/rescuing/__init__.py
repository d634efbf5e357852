"""The member of OOMGuard, and its parts."""

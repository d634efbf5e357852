"""The member of MemoryAwareBatchSizeFinder, and its parts."""

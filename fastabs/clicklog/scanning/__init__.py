"""Out-of-core logs: scans, spilling to disk, external sorting and summaries."""

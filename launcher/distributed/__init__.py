"""The process group: joining it, and what its ranks share."""

"""The dashboard: pages that only read. What a person decides on them is signed on their own machine."""

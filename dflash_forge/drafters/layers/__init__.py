"""The torch parts that drafters share, and the interface that they all offer."""

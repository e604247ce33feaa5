"""What a judge may see of an attempt, and the read-only tools with which it looks."""

"""Training nano from scratch."""

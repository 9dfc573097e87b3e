"""Workers that run the speech and image codecs on their own threads, and batch calls across requests."""

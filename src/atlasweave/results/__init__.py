"""What a run leaves on disk, and how the next run resumes it."""

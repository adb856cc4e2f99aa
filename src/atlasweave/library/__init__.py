"""The atlas store on disk."""

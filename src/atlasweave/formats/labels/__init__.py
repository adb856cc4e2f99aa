"""Label maps in: their ids, their masks, and their place on a scan."""

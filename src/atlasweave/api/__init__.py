"""The verbs of the command line, as functions. `atlasweave` exports them."""

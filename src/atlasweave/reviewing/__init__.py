"""The review page: a server on this machine, and in `page/` what it sends to the browser."""

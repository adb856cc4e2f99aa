"""`python -m atlasweave`."""

from atlasweave.cli import main

main()

"""One module per command, each with a `main(args)`. Results go to stdout, and everything else to stderr."""

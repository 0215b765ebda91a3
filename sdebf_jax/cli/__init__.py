"""The `sdebf` command: arguments in, one call, output out."""

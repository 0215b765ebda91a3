"""`python -m sdebf_jax` is the `sdebf` command."""

from sdebf_jax.cli.main import main

if __name__ == "__main__":
    main()

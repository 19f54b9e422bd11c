"""Lets `python -m ugcl_jax.cli` stand in for `ugcl`."""

from ugcl_jax.cli.main import main

main()

"""Lets `python -m ddp_bench` run the command line."""

from ddp_bench.commands.cli.main import main

if __name__ == "__main__":
    main()

"""Hydra changes the working directory, and builds the loader from a config."""

import time

import hydra


@hydra.main(version_base=None)
def main(config):
    for _ in hydra.utils.instantiate(config.loader, dataset=list(range(10**4)), _convert_="all"):
        time.sleep(0.01)


main()

"""The log: a few plain lines a round, on standard error."""

import logging

OUR_PACKAGES = ("node", "validator", "protocol")


def set_up_logging(level: str = "info") -> None:
    logging.basicConfig(
        format="%(asctime)s %(levelname)-7s %(message)s",
        datefmt="%H:%M:%S",
        level=logging.WARNING,
        force=True,
    )
    for name in OUR_PACKAGES:
        logging.getLogger(name).setLevel(level.upper())

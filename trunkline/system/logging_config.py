"""Logging configuration for the CLI. A program that imports Trunkline configures logging itself."""

import logging


def configure_logging() -> None:
    logging.basicConfig(format="%(asctime)s %(levelname)s %(message)s", datefmt="%H:%M:%S")
    logging.getLogger("trunkline").setLevel(logging.INFO)

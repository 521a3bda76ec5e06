"""Train the builtin model and save it to FOLDER."""

import argparse
import logging
from pathlib import Path

if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path, metavar="FOLDER")
    parser.add_argument("--device", default="cuda", help="default: cuda")
    args = parser.parse_args()
    logging.basicConfig(level=logging.INFO, format="%(asctime)s %(message)s")

    from demo_pipeline.builtin.train import train

    train(args.folder, args.device)

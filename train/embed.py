"""Encode scans into a table of slice embeddings."""

from argparse import Namespace
from pathlib import Path
from typing import TYPE_CHECKING

from ct_phase.data.unlabeled import read_scans_to_embed
from ct_phase.errors import UsageError
from ct_phase.runtimes.selection import BUNDLED_MODEL
from ct_phase.runtimes.torch_runtime import load_model
from ct_phase.training.scripts import create_script_parser, log_excluded_scans, run_script

if TYPE_CHECKING:
    from accelerate import Accelerator


def main(options: Namespace, accelerator: "Accelerator") -> int:
    from ct_phase.training.embedding import write_embedding_table

    scans = read_scans_to_embed(Path(options.data))
    model = load_model(options.encoder, "cpu")
    encoder = getattr(model, "encoder", model)
    if not hasattr(encoder, "embedding_size"):
        raise UsageError(f"{options.encoder} is a {type(model).__name__}, which has no slice encoder")
    scan_errors = write_embedding_table(scans, encoder, options.output, accelerator, options.workers)
    log_excluded_scans(scan_errors)
    accelerator.print(f"Embedded {len(scans) - len(scan_errors):,} of {len(scans):,} scans in {options.output}")
    return int(bool(scan_errors))


if __name__ == "__main__":
    parser = create_script_parser(
        __doc__, "a manifest, a VinDr Multiphase or WAW-TACE download, or scans without labels"
    )
    parser.add_argument(
        "--encoder", default=BUNDLED_MODEL, help="an encoder or a complete model; default: the bundled model"
    )
    parser.add_argument(
        "--workers", type=int, default=0, help="number of scan loader processes per rank; a GPU needs about 8"
    )
    run_script(parser, main)

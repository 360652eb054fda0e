"""Cross-validate the BERT head on an embedding table, and save the folds' heads as one model."""

from argparse import Namespace
from typing import TYPE_CHECKING, Any

from ct_phase import CTPhaseBertConfig, CTPhaseBertForSequenceClassification, CTPhaseModel
from ct_phase.training.cross_validation import CrossValidation
from ct_phase.training.examples import ScanExamples
from ct_phase.training.loop import Schedule
from ct_phase.training.scripts import (
    add_fold_arguments,
    add_schedule_arguments,
    apply_schedule_overrides,
    create_script_parser,
    run_script,
)
from ct_phase.training.standardization import StandardizedProjection

if TYPE_CHECKING:
    from accelerate import Accelerator

PRESETS = {
    "paper": Schedule(epochs=20, batch_size=20, learning_rate=1e-5),
    "small": Schedule(
        epochs=30, batch_size=8, learning_rate=1e-3, warmup_epochs=2, cosine_decay=True, weight_decay=0.05
    ),
}


def main(options: Namespace, accelerator: "Accelerator") -> None:
    from ct_phase.data.embedding_tables import EmbeddingTable

    with accelerator.main_process_first():
        table = EmbeddingTable.from_location(options.data)
    encoder = table.load_encoder(options.encoder)
    schedule = apply_schedule_overrides(PRESETS[options.preset], options)
    cross_validation = CrossValidation(
        table.read_metadata(), options.folds, schedule, options.output, accelerator, options.select_on_reported_fold
    )
    config = CTPhaseBertConfig.from_preset(
        options.preset,
        embedding_size=encoder.embedding_size,
        encoder_fingerprint=table.encoder_fingerprint,
        id2label=dict(enumerate(cross_validation.labels)),
        hidden_dropout_prob=options.dropout,
        attention_probs_dropout_prob=options.dropout,
    )
    has_projection = config.embedding_size != config.hidden_size  # the paper's head has no projection layer

    def build_head(training: ScanExamples) -> Any:
        head: Any = CTPhaseBertForSequenceClassification(config)
        if has_projection:
            head.projection = StandardizedProjection(head.projection, training)
        return head

    heads, calibration, summary = cross_validation.train_ensemble(
        build_head, "inputs_embeds", table.get_embeddings, table.count_slices_per_scan()
    )
    if has_projection:
        for head in heads:
            head.projection = head.projection.to_linear()
    if accelerator.is_main_process:
        name = f"ct-phase-bert-{options.preset}"
        model = CTPhaseModel.from_parts(
            encoder, heads, name=name, embedded_in=table.embedded_in, **calibration._asdict()
        )
        model.save_pretrained(options.output)
        print(summary)


if __name__ == "__main__":
    parser = create_script_parser(
        __doc__, "an embedding table: the directory that embed.py wrote, or org/name on the Hub"
    )
    parser.add_argument("--encoder", help="the encoder that produced the table; default: the copy in the table")
    parser.add_argument("--dropout", type=float, default=0.1)
    add_fold_arguments(parser)
    add_schedule_arguments(parser)
    run_script(parser, main)

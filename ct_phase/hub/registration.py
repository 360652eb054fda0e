"""Registers the Auto classes and the task on import. `import_hook` imports this module after transformers."""

import logging

from transformers import (
    AutoConfig,
    AutoImageProcessor,
    AutoModel,
    AutoModelForPreTraining,
    AutoModelForSequenceClassification,
)
from transformers.pipelines import PIPELINE_REGISTRY

from ct_phase.hub.pipeline import TASK_NAME, CTPhasePipeline
from ct_phase.hub.publish import publish_model
from ct_phase.models.image_processing import CTPhaseImageProcessor
from ct_phase.models.modeling_3d import CTPhase3DModel
from ct_phase.models.modeling_base import CTPreTrainedModel
from ct_phase.models.modeling_bert import CTPhaseBertForSequenceClassification
from ct_phase.models.modeling_encoders import CTMAEEncoder, CTTimmEncoder
from ct_phase.models.modeling_mae import CTMAEForPreTraining
from ct_phase.models.modeling_organs import CTOrganEncoder
from ct_phase.models.modeling_phase import CTPhaseModel
from ct_phase.runtimes.selection import BUNDLED_MODEL
from ct_phase.sources.inputs import open_scans

_SCAN_CLASSIFIERS = (CTPhaseBertForSequenceClassification, CTPhaseModel, CTPhase3DModel)
_IMAGE_PROCESSOR_CLASSES = dict.fromkeys(("pil", "torchvision"), CTPhaseImageProcessor)

for model in (CTMAEEncoder, CTTimmEncoder, CTOrganEncoder, *_SCAN_CLASSIFIERS):
    config = model.config_class
    AutoConfig.register(config.model_type, config)
    AutoModel.register(config, model)
    AutoImageProcessor.register(config, image_processor_classes=_IMAGE_PROCESSOR_CLASSES)
    if model in _SCAN_CLASSIFIERS:
        AutoModelForSequenceClassification.register(config, model)
AutoModelForPreTraining.register(CTMAEForPreTraining.config_class, CTMAEForPreTraining)
CTPreTrainedModel.publisher = publish_model
CTPhaseImageProcessor.scan_loader = open_scans

# Suppress the warning that a default model may change. This default changes only with the ct-phase version.
logging.getLogger("transformers.pipelines").addFilter(
    lambda log_record: f"defaulted to {BUNDLED_MODEL} " not in str(log_record.msg)
)
PIPELINE_REGISTRY.register_pipeline(
    TASK_NAME, CTPhasePipeline, pt_model=AutoModel, default={"model": (str(BUNDLED_MODEL), "main")}
)

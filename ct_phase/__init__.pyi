from .archive.runs import predict as predict
from .archive.runs import predict_to_file as predict_to_file
from .hub.pipeline import CTPhasePipeline as CTPhasePipeline
from .models.configuration_encoders import CTMAEConfig as CTMAEConfig
from .models.configuration_encoders import CTTimmConfig as CTTimmConfig
from .models.configuration_phase import CTPhase3DConfig as CTPhase3DConfig
from .models.configuration_phase import CTPhaseBertConfig as CTPhaseBertConfig
from .models.configuration_phase import CTPhaseConfig as CTPhaseConfig
from .models.image_processing import CTPhaseImageProcessor as CTPhaseImageProcessor
from .models.modeling_3d import CTPhase3DModel as CTPhase3DModel
from .models.modeling_bert import CTPhaseBertForSequenceClassification as CTPhaseBertForSequenceClassification
from .models.modeling_encoders import CTMAEEncoder as CTMAEEncoder
from .models.modeling_encoders import CTTimmEncoder as CTTimmEncoder
from .models.modeling_mae import CTMAEForPreTraining as CTMAEForPreTraining
from .models.modeling_phase import CTPhaseModel as CTPhaseModel
from .models.preprocessing import Preprocessing as Preprocessing
from .records.record import Record as Record
from .records.result_files import read_results as read_results
from .records.summary import Summary as Summary
from .scans.reading import find_scans as find_scans
from .scans.scan import Rejection as Rejection
from .scans.scan import Scan as Scan
from .sorting.order import best_volumes as best_volumes
from .sorting.order import hanging_order as hanging_order
from .sorting.studies import sort_studies as sort_studies

__version__: str

# python -m monai.bundle run inference --config_file inference.yaml --model RUN --dataset_dir SCANS --output_dir OUT

# Settings. `--help` explains each; null leaves the choice to the model's plan.
dataset_dir: null
output_dir: null
model: null
checksum: null
trust: false
task: auto
subject_pattern: null
amp: true
gpu_ids: null
num_workers: auto
accept_unusual: false
contact_sheet: false

# For segmentation and classification.
threshold: null
mirror: false

# For segmentation.
contrasts: null
multichannel: null
keep_largest: null
fill_holes: null
remove_small_mm3: null
overlap: 0.5
output_format: null
probabilities: false
uncertainty: false

# For reconstruction.
accelerations: null
center_fractions: null
mask_type: null
nifti: false

# For classification.
positive_class: null

# The wiring. Every node is real: overriding one changes the run.
inference:
  _target_: tachyvox.workflows.applying.predict  # runs the stages and the evaluator
run: "@inference"

bundle_root:
  _target_: tachyvox.workflows.config.find_bundle_root
request:  # the settings above, converted and checked
  _target_: tachyvox.workflows.config.read_request
  workflow: inference
settings: $@request.settings
group:  # this process among those that torchrun started, or alone
  _target_: tachyvox.distributed.join
  gpu_ids: $@settings.gpu_ids
  device: $@request.device
device: $@group.device
trained:  # the model's plan and weights
  _target_: tachyvox.workflows.trained.open_model
  bundle_root: "@bundle_root"
  settings: "@settings"

setup:  # each stage takes only those above it, and gives a frozen record
  cohort:  # the cases, from the dataset's layout
    _target_: tachyvox.workflows.cohort.cases_to_apply
    settings: "@settings"
    trained: "@trained"
    labelled: false
    group: "@group"
  predictor:  # Scan -> Preprocessed -> Prediction
    _target_: tachyvox.workflows.trained.make_predictor
    trained: "@trained"
    settings: "@settings"
  loop:  # Case -> Prediction -> files
    _target_: tachyvox.workflows.loops.prediction_loop
    predictor: "@setup::predictor"
    trained: "@trained"
    cohort: "@setup::cohort"
    request: "@request"
    group: "@group"

network_def:
  _target_: tachyvox.workflows.trained.planned_network
  trained: "@trained"
network:
  _target_: tachyvox.workflows.trained.with_weights
  network: "@network_def"
  trained: "@trained"
  device: $@group.device
inferer:  # for segmentation, a sliding window with Gaussian weights
  _target_: tachyvox.workflows.trained.planned_inferer
  predictor: "@setup::predictor"

dataset:
  _target_: monai.data.Dataset
  data: $@setup::loop.items
  transform: $@setup::loop.load
sampler:  # pads, so that all processes take equal steps
  _target_: monai.data.DistributedSampler
  dataset: "@dataset"
  num_replicas: $@group.size
  rank: $@group.rank
  shuffle: false
dataloader:
  _target_: tachyvox.data.loading.EvalLoader
  dataset: "@dataset"
  sampler: "@sampler"
  group: "@group"
  num_workers: $@settings.num_workers
handlers:
  - _target_: tachyvox.engine.handlers.ProgressBar
evaluator:
  _target_: tachyvox.engine.evaluator.SupervisedEvaluator
  device: $@group.device
  val_data_loader: "@dataloader"
  network: "@network"
  loop: "@setup::loop"
  group: "@group"
  inferer: "@inferer"
  val_handlers: "@handlers"
  amp: $@settings.amp

# python -m monai.bundle run training --config_file train.yaml --dataset_dir DATA --output_dir RUN

# Settings. `--help` explains each; null leaves the choice to the plan.
dataset_dir: null
output_dir: null
model: null
checksum: null
trust: false
task: auto
plan: null
epochs: null
steps_per_epoch: null
max_minutes: null
batch_size: null
learning_rate: null
patience: null
min_improvement: 0.0
architecture: null
folds: 5
fold: 0
seed: 0
split: null
subject_pattern: null
stratify_by: null
hold_out: null
balance_by: null
amp: true
gpu_ids: null
num_workers: auto
cache: auto
cache_dir: null
cache_gb: null
parallel: data
recompute: null
compile: false
accumulation: 1
trackers: null

# For segmentation and classification.
pretrained: null
patch_size: null
augmentation: null
threshold: null

# For segmentation.
framing: null
contrasts: null
multichannel: null
label_suffix: null
soft_labels: null
classes: null
partial_labels: null
spatial_dims: null
slice_axis: null
slice_filter: empty_input
spacing: null
loss_name: null
keep_largest: null
fill_holes: null
remove_small_mm3: null

# For reconstruction.
accelerations: null
center_fractions: null
mask_type: null

# For classification.
class_column: null
positive_class: null

# The wiring. Every node is real: overriding one changes the run.
training:
  _target_: tachyvox.workflows.training.train  # runs the stages and the trainer, and writes the run's files
run: "@training"

bundle_root:
  _target_: tachyvox.workflows.config.find_bundle_root
request:  # the settings above, converted and checked
  _target_: tachyvox.workflows.config.read_request
  workflow: training
settings: $@request.settings
group:  # this process among those that torchrun started, or alone
  _target_: tachyvox.distributed.join
  gpu_ids: $@settings.gpu_ids
  device: $@request.device
device: $@group.device

setup:  # each stage takes only those above it, and gives a frozen record
  run:  # the output folder, and the run in it if that is being continued
    _target_: tachyvox.workflows.stages.open_run
    request: "@request"
    group: "@group"
  cohort:  # the cases, from the dataset's layout
    _target_: tachyvox.workflows.stages.find_cases
    run: "@setup::run"
  fingerprint:  # each case's size, spacing, intensities and labels
    _target_: tachyvox.workflows.stages.fingerprint
    cohort: "@setup::cohort"
    run: "@setup::run"
  split:  # by subject
    _target_: tachyvox.workflows.stages.split
    fingerprint: "@setup::fingerprint"
    run: "@setup::run"
  planner_input:
    _target_: tachyvox.workflows.stages.planner_input
    fingerprint: "@setup::fingerprint"
    split: "@setup::split"
    run: "@setup::run"
  plan:  # preprocessing, patch, network and schedule; saved as plan.yaml
    _target_: tachyvox.workflows.stages.make_plan
    given: "@setup::planner_input"
    cohort: "@setup::cohort"
    run: "@setup::run"
  task:
    _target_: tachyvox.tasks.from_plan
    plan: "@setup::plan"
  limits:  # what ends the run
    _target_: tachyvox.workflows.stages.limits
    task: "@setup::task"
    run: "@setup::run"
  start:  # the checkpoint, if there is one
    _target_: tachyvox.workflows.stages.start
    run: "@setup::run"
  memory:
    _target_: tachyvox.workflows.stages.memory
    task: "@setup::task"
    given: "@setup::planner_input"
    run: "@setup::run"
  items:  # the cases, or their slices, to train and to validate on
    _target_: tachyvox.workflows.stages.items
    task: "@setup::task"
    fingerprint: "@setup::fingerprint"
    split: "@setup::split"
    run: "@setup::run"
  cache:
    _target_: tachyvox.workflows.stages.choose_cache
    task: "@setup::task"
    items: "@setup::items"
    fingerprint: "@setup::fingerprint"
    run: "@setup::run"

network_def:  # an override goes into plan.yaml, so that inference builds the same network
  _target_: tachyvox.workflows.training.planned_network
  task: "@setup::task"
  seed: $@settings.seed
network:
  _target_: tachyvox.engine.parallel.ParallelNetwork
  network:
    _target_: tachyvox.workflows.training.with_first_weights
    network: "@network_def"
    task: "@setup::task"
    run: "@setup::run"
    start: "@setup::start"
  group: "@group"
  parallel: $@settings.parallel
  recompute: $@setup::memory.recompute
loss:
  _target_: tachyvox.workflows.training.planned_loss
  task: "@setup::task"
optimizer:  # AdamW, but for the weights that the plan gives to Muon
  _target_: tachyvox.engine.optimizer.Muon
  params:
    _target_: tachyvox.workflows.training.planned_groups
    network: "@network"
    plan: "@setup::plan"
  lr: $@setup::plan.training.learning_rate
  weight_decay: $@setup::plan.training.weight_decay
val_interval: 1

datasets:  # by cache mode; each still needs its data and transform
  persistent:
    _target_: tachyvox.data.datasets.PersistentDataset
    _mode_: callable
    cache: "@setup::cache"
    group: "@group"
    may_defer: $@setup::limits.ignores_the_clock
  smart:
    _target_: tachyvox.data.datasets.SmartCacheDataset
    _mode_: callable
    cache: "@setup::cache"
    group: "@group"
    seed: $@settings.seed
    epochs: $@setup::plan.training.epochs
    epochs_done: $@setup::start.epochs_done
  memory:
    _target_: tachyvox.data.datasets.MemoryDataset
    _mode_: callable
    group: "@group"
  none:
    _target_: monai.data.Dataset
    _mode_: callable

train:  # a scan's way to the loss, from top to bottom
  preprocessing:  # Case -> Scan -> Preprocessed, once for each case
    _target_: tachyvox.tasks.base.Preprocess
    task: "@setup::task"
    disk: $@setup::fingerprint.disk
  dataset:  # keeps the preprocessed cases
    _target_: $@datasets[@setup::cache.mode]
    data: $@setup::items.train
    transform: "@train::preprocessing"
  batch_layout:  # which slots of each global batch are this process's
    _target_: tachyvox.data.sampling.BatchLayout.of
    batch_size: $@setup::plan.training.batch_size
    steps_per_epoch: $@setup::plan.training.steps_per_epoch
    accumulation: $@settings.accumulation
    stackable: $@setup::task.samples_stack
    group: "@group"
  sampler:  # which case fills each slot
    _target_: tachyvox.data.sampling.DistributedSampler
    dataset: "@train::dataset"
    layout: "@train::batch_layout"
    shuffle: true
    seed: $@settings.seed
    weigh:
      _target_: tachyvox.workflows.training.case_weights
      task: "@setup::task"
      items: $@setup::items.train
      balance_by: $@settings.balance_by
  draw_sample: $@setup::task.sampler(@setup::items.train, @settings.balance_by)  # Preprocessed -> sample
  transforms: []  # yours: MONAI dictionary transforms, for the image and label of each sample
  dataloader:  # samples -> batch
    _target_: tachyvox.data.loading.TrainLoader
    dataset: "@train::dataset"
    sampler: "@train::sampler"
    draw_sample: "@train::draw_sample"
    transforms: "@train::transforms"
    layout: "@train::batch_layout"
    seed: $@settings.seed
    num_workers: $@settings.num_workers
  inferer:
    _target_: SimpleInferer
  handlers: []  # yours. One of a kind that is listed below takes its place.
  own_handlers:  # the trainer's, which run first, in this order
    - _target_: tachyvox.engine.handlers.LearningRateSchedule
      warm_up: 0.03
      decay: 0.6
    - _target_: ValidationHandler
      validator: "@validate::evaluator"
      interval: "@val_interval"
    - _target_: tachyvox.engine.handlers.History
      validator: "@validate::evaluator"
      keeps_last: $@setup::items.keeps_last
    - _target_: tachyvox.engine.checkpointer.Checkpointer
      folder: $@setup::run.folder
      resume_from: $@setup::start.checkpoint
      minutes: 9
    - _target_: tachyvox.trackers.handler.Trackers
      settings: $@setup::run.settings
      plan: "@setup::plan"
    - _target_: tachyvox.engine.handlers.SmartCacheHandler
      dataset: "@train::dataset"
    - _target_: tachyvox.engine.handlers.ProgressBar
    - _target_: tachyvox.engine.handlers.WaitWarning
  trainer:  # batch -> augmentation on the device -> network -> loss
    _target_: tachyvox.engine.trainer.SupervisedTrainer
    device: $@group.device
    max_epochs: $@setup::plan.training.epochs
    train_data_loader: "@train::dataloader"
    network: "@network"
    optimizer: "@optimizer"
    loss_function: "@loss"
    prepare_batch: $@setup::task.prepare_batch
    apply_loss: $@setup::task.apply_loss  # asks only what the labels know
    inferer: "@train::inferer"
    limits: "@setup::limits"
    seed: $@settings.seed
    own_handlers: "@train::own_handlers"
    train_handlers: "@train::handlers"
    amp: $@settings.amp  # true unless the setting above is changed
    max_gradient_norm: $@setup::task.max_gradient_norm
    compile: $@settings.compile

validate:
  preprocessing: "@train::preprocessing"
  loop:  # Preprocessed -> Prediction -> rows of scores
    _target_: tachyvox.workflows.loops.validation_loop
    task: "@setup::task"
    items: $@setup::items.validation
  dataset:
    _target_: $@datasets[@setup::cache.validation_mode]
    data: $@setup::items.validation
    transform: "@validate::preprocessing"
  sampler:  # pads, so that all processes take equal steps
    _target_: monai.data.DistributedSampler
    dataset: "@validate::dataset"
    num_replicas: $@group.size
    rank: $@group.rank
    shuffle: false
  dataloader:
    _target_: tachyvox.data.loading.EvalLoader
    dataset: "@validate::dataset"
    sampler: "@validate::sampler"
    group: "@group"
    num_workers: $@settings.num_workers
  inferer: $@setup::task.inferer(quick=True)
  handlers:
    - _target_: tachyvox.engine.handlers.ProgressBar
  evaluator:
    _target_: tachyvox.engine.evaluator.SupervisedEvaluator
    device: $@group.device
    val_data_loader: "@validate::dataloader"
    network: "@network"
    loop: "@validate::loop"
    group: "@group"
    inferer: "@validate::inferer"
    val_handlers: "@validate::handlers"
    amp: $@settings.amp

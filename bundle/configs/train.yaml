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
  _target_: tachyvox.workflows.runner.run  # builds request, group and job, then runs the engine
  engine: train::trainer
run: "@training"

bundle_root:
  _target_: tachyvox.workflows.config.find_bundle_root
request:  # the settings above, converted and checked
  _target_: tachyvox.workflows.config.read_request
  workflow: training
group:  # this process among those that torchrun started, or alone
  _target_: tachyvox.distributed.join
  gpu_ids: $@request.settings.gpu_ids
  device: $@request.device
device: $@group.device
job:  # cases, survey, split, plan and cache; and the checkpoint, when a run continues
  _target_: tachyvox.workflows.training.TrainingJob
  request: "@request"
  group: "@group"

network_def:  # an override goes into plan.yaml, so that inference builds the same network
  _target_: tachyvox.workflows.training.seeded_network
  job: "@job"
network:
  _target_: tachyvox.engine.parallel.ParallelNetwork
  _requires_: "@job"
  network: $@job.initialized(@network_def)
  group: "@group"
  parallel: $@job.settings.parallel
  recompute: $@job.memory.recompute
loss:
  _target_: tachyvox.workflows.training.planned_loss
  job: "@job"
optimizer:  # AdamW, but for the weights that the plan gives to Muon
  _target_: tachyvox.engine.optimizer.Muon
  params:
    _target_: tachyvox.workflows.training.planned_groups
    job: "@job"
    network: "@network"
  lr: $@job.plan.training.learning_rate
  weight_decay: $@job.plan.training.weight_decay
val_interval: 1

datasets:  # by cache mode; each still needs its data and transform
  persistent:
    _target_: tachyvox.data.datasets.PersistentDataset
    _mode_: callable
    cache: $@job.cache
    group: "@group"
    may_defer: $@job.may_defer_preparation
  smart:
    _target_: tachyvox.data.datasets.SmartCacheDataset
    _mode_: callable
    cache: $@job.cache
    group: "@group"
    seed: $@job.settings.seed
    epochs: $@job.plan.training.epochs
    epochs_done: $@job.epochs_done
  memory:
    _target_: tachyvox.data.datasets.MemoryDataset
    _mode_: callable
    group: "@group"
  none:
    _target_: monai.data.Dataset
    _mode_: callable

train:
  preprocessing: $@job.preprocess
  dataset:
    _target_: $@datasets[@job.cache.mode]
    data: $@job.train_items
    transform: "@train::preprocessing"
  layout:  # which slots of each global batch are this process's
    _target_: tachyvox.data.sampling.BatchLayout.of
    batch_size: $@job.plan.training.batch_size
    steps_per_epoch: $@job.plan.training.steps_per_epoch
    accumulation: $@job.settings.accumulation
    stackable: $@job.task.samples_stack
    group: "@group"
  sampler:
    _target_: tachyvox.data.sampling.DistributedSampler
    dataset: "@train::dataset"
    layout: "@train::layout"
    shuffle: true
    seed: $@job.settings.seed
    weigh: $@job.weigh
  dataloader:
    _target_: tachyvox.data.loading.TrainLoader
    dataset: "@train::dataset"
    sampler: "@train::sampler"
    draw_sample: $@job.cut
    layout: "@train::layout"
    seed: $@job.settings.seed
    num_workers: $@job.settings.num_workers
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
      keeps_last: $@job.keeps_last
    - _target_: tachyvox.engine.checkpointer.Checkpointer
      folder: $@job.folder
      resume_from: $@job.checkpoint
      minutes: 9
    - _target_: tachyvox.trackers.handler.Trackers
      settings: $@job.settings
      plan: $@job.plan
    - _target_: tachyvox.engine.handlers.SmartCacheHandler
      dataset: "@train::dataset"
    - _target_: tachyvox.engine.handlers.ProgressBar
    - _target_: tachyvox.engine.handlers.WaitWarning
  trainer:
    _target_: tachyvox.engine.trainer.SupervisedTrainer
    device: $@group.device
    max_epochs: $@job.plan.training.epochs
    train_data_loader: "@train::dataloader"
    network: "@network"
    optimizer: "@optimizer"
    loss_function: "@loss"
    prepare_batch: $@job.task.prepare_batch
    inferer: "@train::inferer"
    limits: $@job.limits
    seed: $@job.settings.seed
    own_handlers: "@train::own_handlers"
    train_handlers: "@train::handlers"
    amp: $@job.settings.amp  # true unless the setting above is changed
    max_gradient_norm: $@job.task.max_gradient_norm
    compile: $@job.settings.compile

validate:
  preprocessing: "@train::preprocessing"
  procedure: $@job.task.validation(@job.validation_items)
  dataset:
    _target_: $@datasets[@job.cache.validation_mode]
    data: $@job.validation_items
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
    num_workers: $@job.settings.num_workers
  inferer: $@job.task.inferer()
  handlers:
    - _target_: tachyvox.engine.handlers.ProgressBar
  evaluator:
    _target_: tachyvox.engine.evaluator.SupervisedEvaluator
    device: $@group.device
    val_data_loader: "@validate::dataloader"
    network: "@network"
    procedure: "@validate::procedure"
    group: "@group"
    inferer: "@validate::inferer"
    val_handlers: "@validate::handlers"
    amp: $@job.settings.amp

format_version: 1
task: reconstruction
network:
  name: varnet
  arguments:
    cascades: 1
    filters: 2
    poolings: 1
    sensitivity_filters: 2
    sensitivity_poolings: 0
    smooth: true
training:
  batch_size: 1
  steps_per_epoch: 3
  learning_rate: 0.004
  weight_decay: 0.0
  epochs: 2
  max_minutes: null
  validation_cases: null
  pretrained: null
recipe: {}
defaults:
  accelerations: [4.0]
  mask_type: random
traits:
  coils: [2.0, 2.0]
  size (columns): [32.0, 32.0]
  size (rows): [32.0, 32.0]
  spacing (columns): [0.75, 0.75]
  spacing (rows): [0.5, 0.5]

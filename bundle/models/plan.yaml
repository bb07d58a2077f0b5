format_version: 1
task: segmentation
network:
  name: unet
  arguments:
    spatial_dims: 3
    in_channels: 1
    out_channels: 3
    features: [24, 48, 96]
    strides:
    - [2, 2, 2]
    - [2, 2, 2]
    - [2, 2, 2]
    kernels:
    - [3, 3, 3]
    - [3, 3, 3]
    - [3, 3, 3]
    depth: 1
    norm: batch
training:
  batch_size: 2
  steps_per_epoch: 410
  learning_rate: 0.006
  weight_decay: 0.05
  epochs: null
  max_minutes: 5.0
  validation_cases: null
recipe:
  slice_axis: null
  spacing_mm: [1.0, 1.0, 1.0]
  patch: [32, 48, 32]
  typical_spacing_mm: [1.0, 1.0, 1.0]
  channels:
  - name: MRI
    normalization: zscore
    clip: []
    mean: 0.0
    deviation: 1.0
  labels:
    classes:
    - name: Anterior
      values: [1]
      written: 1
    - name: Posterior
      values: [2]
      written: 2
    activation: softmax
    file_per_class: false
    soft: false
    ignore: null
  loss: dice_ce
  foreground_share: 0.33
  slice_filter: empty_input
  augmentation:
    rotation_probability: 0.1
    rotation_degrees: [15, 15, 15]
    scale_probability: 0.1
    scale_range: [0.85, 1.15]
    mirror_probability: 0.5
    mirror_axes: []
    flat_axes: []
    noise_probability: 0.05
    noise_range: [0.0, 0.1]
    blur_probability: 0.1
    blur_range: [0.5, 1.0]
    brightness_probability: 0.075
    brightness_range: [0.75, 1.25]
    contrast_probability: 0.075
    contrast_range: [0.75, 1.25]
    low_resolution_probability: 0.125
    low_resolution_range: [0.5, 1.0]
    inverted_gamma_probability: 0.05
    gamma_probability: 0.15
    gamma_range: [0.7, 1.5]
defaults: {}
traits:
  high intensity: [89.0, 486420.0]
  low intensity: [4.0, 26085.0]
  size (back–front): [40.0, 58.0]
  size (foot–head): [24.0, 45.0]
  size (left–right): [31.0, 42.0]
  spacing (back–front): [1.0, 1.0]
  spacing (foot–head): [1.0, 1.0]
  spacing (left–right): [1.0, 1.0]

format_version: 1
task: segmentation
network:
  name: unet
  arguments:
    spatial_dims: 3
    in_channels: 1
    out_channels: 3
    features: [4, 8]
    strides:
    - [1, 1, 1]
    - [2, 2, 2]
    kernels:
    - [3, 3, 3]
    - [3, 3, 3]
    depth: 1
    norm: batch
training:
  batch_size: 2
  steps_per_epoch: 3
  learning_rate: 0.006
  weight_decay: 0.05
  epochs: 2
  max_minutes: null
  validation_cases: null
  pretrained: null
recipe:
  slice_axis: null
  spacing_mm: [1.0, 1.0, 1.0]
  patch: [12, 12, 8]
  typical_spacing_mm: [1.0, 1.0, 1.0]
  channels:
  - name: image
    normalization: zscore
    clip: []
    mean: 0.0
    deviation: 1.0
  labels:
    classes:
    - name: '1'
      values: [1]
      written: 1
    - name: '2'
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
    rotation_probability: 0.05
    rotation_degrees: [15, 15, 15]
    scale_probability: 0.05
    scale_range: [0.85, 1.15]
    mirror_probability: 0.5
    mirror_axes: [0, 2]
    flat_axes: []
    noise_probability: 0.025
    noise_range: [0.0, 0.1]
    blur_probability: 0.05
    blur_range: [0.5, 1.0]
    brightness_probability: 0.0375
    brightness_range: [0.75, 1.25]
    contrast_probability: 0.0375
    contrast_range: [0.75, 1.25]
    low_resolution_probability: 0.0625
    low_resolution_range: [0.5, 1.0]
    inverted_gamma_probability: 0.025
    gamma_probability: 0.075
    gamma_range: [0.7, 1.5]
    colour_probability: 0.0
    colour_range: [0.2, 0.5]
  framing: patches
defaults: {}
traits:
  high intensity: [323.45, 328.96]
  low intensity: [130.0, 141.51]
  size (back–front): [12.0, 12.0]
  size (foot–head): [8.0, 8.0]
  size (left–right): [12.0, 12.0]
  spacing (back–front): [1.0, 1.0]
  spacing (foot–head): [1.0, 1.0]
  spacing (left–right): [1.0, 1.0]

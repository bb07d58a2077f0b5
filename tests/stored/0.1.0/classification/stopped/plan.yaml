format_version: 1
task: classification
network:
  name: resnet
  arguments:
    spatial_dims: 2
    in_channels: 3
    out_channels: 3
    blocks: [1, 1]
    width: 4
    smooth: true
training:
  batch_size: 16
  steps_per_epoch: 3
  learning_rate: 0.004
  weight_decay: 0.05
  epochs: 2
  max_minutes: null
  validation_cases: null
  pretrained: null
recipe:
  classes: [cross, ring, round]
  multi_label: false
  frame: [16, 16]
  spacing_mm: null
  channels:
  - name: red
    normalization: colour
    clip: []
    mean: 0.485
    deviation: 0.229
  - name: green
    normalization: colour
    clip: []
    mean: 0.456
    deviation: 0.224
  - name: blue
    normalization: colour
    clip: []
    mean: 0.406
    deviation: 0.225
  augmentation:
    rotation_probability: 0.8
    rotation_degrees: [180]
    scale_probability: 0.8
    scale_range: [0.65, 1.35]
    mirror_probability: 0.5
    mirror_axes: [0, 1]
    flat_axes: []
    noise_probability: 0.1
    noise_range: [0.0, 0.1]
    blur_probability: 0.0
    blur_range: [0.5, 1.0]
    brightness_probability: 0.0
    brightness_range: [0.75, 1.25]
    contrast_probability: 0.0
    contrast_range: [0.75, 1.25]
    low_resolution_probability: 0.0
    low_resolution_range: [0.5, 1.0]
    inverted_gamma_probability: 0.0
    gamma_probability: 0.0
    gamma_range: [0.7, 1.5]
    colour_probability: 0.9
    colour_range: [0.2, 0.5]
  shift: 0.06
defaults: {}
traits:
  high intensity: [165.33, 246.33]
  low intensity: [54.67, 108.67]
  size (height): [16.0, 16.0]
  size (width): [16.0, 16.0]

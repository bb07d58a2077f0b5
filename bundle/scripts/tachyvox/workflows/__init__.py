"""What the bundle's YAML files name: the stages of training, prediction and evaluation, and the commands' order."""

# What `make train RECIPE=dense_descriptors` runs on. A param that is left out has the preset's value.
format_version: 1
seed: 0
preset: small  # or full, the paper's size; resnet18 starts from pretrained weights

data:
  path: null  # a folder of photographs or HPatches-style sequences; null is scikit-image's photographs

# Trains a vision backbone's projection and a BiGRU text tower, whose vocabulary comes from the training captions.
towers:
  picture: facebook/dinov2-small
  text: bigru
training:
  epochs: 20
  patience: 3

# The `late` method on the towers that its source describes: a Transformer over detector regions, and DistilBERT.
# Requires pip install '.[detr]'.
towers:
  picture: facebook/detr-resnet-50
  text: distilbert/distilbert-base-uncased
training:
  method: late
  epochs: 20
  patience: 3

# Pairs any vision backbone with a BERT-family text model by training new projection layers.
towers:
  picture: facebook/dinov2-small
  text: distilbert/distilbert-base-uncased
training:
  epochs: 20
  patience: 3

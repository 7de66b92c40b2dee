# Trains for retrieval by class, so the best epoch is selected by mAP. Requires labels.
training:
  method: mutual
  keep: map

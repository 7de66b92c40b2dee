# A triplet loss that uses the hardest negative only when its score differs enough from the positive's.
training:
  method: selective

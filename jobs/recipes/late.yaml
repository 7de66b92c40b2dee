# Trains a late-interaction reranker, which matches image regions with words.
training:
  method: late

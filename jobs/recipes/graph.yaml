# Trains a reranker that runs a graph network over the regions and words of each image-text pair.
training:
  method: graph

# The `late` method as patent CN113836354A claims it: unnormalized dot products, no temperature, and image anchors only.
# The contrastive loss still trains the embeddings, because a search uses them to retrieve the candidates to rerank.
training:
  method: late
methods:
  late:
    normalise: false
    both_ways: false

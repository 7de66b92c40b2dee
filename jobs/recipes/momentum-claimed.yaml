# The `momentum` method as patent CN112990297A claims it: the positive key comes from the online towers, both towers
# share one MLP, and the epoch with the lowest training loss is kept.
training:
  method: momentum
  keep: loss
  patience: 3
methods:
  momentum:
    positive: online
    in_batch: false
    shared_mlp: true
    momentum: 0.99
    queue_size: 2048
    scale: 14.29 # BriVL's temperature of 0.07

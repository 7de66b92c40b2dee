# Takes negatives from queues that momentum encoders fill. Use it when the batch size must be small.
training:
  method: momentum

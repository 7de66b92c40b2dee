# Trains every layer except token embedding tables with more than 100,000 rows. No layer's output is cached.
training:
  trained_blocks: all
  batch_size: 256
  epochs: 5

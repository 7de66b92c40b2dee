# Trades recall for time: trains on a sample of the data, with a quarter of the tokens in the trained blocks.
training:
  items: 2000
  token_share: 0.25
  validation_items: 256

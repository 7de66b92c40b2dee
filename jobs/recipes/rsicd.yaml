# All of RSICD on a few CPU cores. Five epochs with token merging take less time than the default three without it.
training:
  epochs: 5
  patience: 2
  token_share: 0.25

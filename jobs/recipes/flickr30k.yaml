# SelHN's published settings. The data is a parquet file with captions, a split, and 36 x 2048 detector features
# in the column `regions`. Unlike SelHN, Crossray uses mean pooling and a cosine learning rate schedule, and a batch
# holds all five captions of each of its 128 images.
data:
  regions_column: regions
towers:
  picture: regions
  text: google-bert/bert-base-uncased
  width: 1024
  region_layers: 0
training:
  method: selective
  epochs: 30
  patience: 5
  batch_size: 128
  trained_blocks: 0
  head_learning_rate: 5.0e-4
  clip_norm: 2

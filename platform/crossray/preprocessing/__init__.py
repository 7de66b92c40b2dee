"""The image decoder, text normalizer and region feature codec that datasets, training and queries all share."""

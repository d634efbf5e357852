"""`BucketBatchSampler`: its configuration, the plan of an epoch, and its place under a Trainer."""

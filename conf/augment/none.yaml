# No flips or jitter. Crops stay, since they bound memory; augment.crop=null turns them off.
hflip: 0.0
scale_jitter: 0.0
colour: 0.0

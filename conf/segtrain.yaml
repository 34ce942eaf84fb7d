# Every setting and its default. Override any on the command line: train.batch_size=8
# "auto" is planned from the data or the machine; a value you give always wins.
defaults:
  - _self_
  - model: null    # model=maskrcnn_resnet50_fpn_v2
  - augment: null  # augment=top_down or augment=none

recipe: auto       # auto: planned from the data. torchvision: stock sizes, anchors, sample counts and SGD
device: auto       # auto, cpu, cuda or cuda:N
seed: 0
resume: null       # a run folder, or auto: go on in run.dir if it holds a run, else start
checkpoint: null   # a .pt file, or a run folder for its best.pt; all but export take model.onnx too
predictions: null  # evaluate: a COCO results file to score in place of a checkpoint
input: null        # a file, folder or glob: of pictures to predict on, or for review to rank for labelling
runs: null         # compare: [RUN_DIR,RUN_DIR]; the others are held against the first
format: torchvision  # export: torchvision or onnx

run:
  dir: null        # where the command writes; by default a new folder under runs/

data:
  root: null             # the data set; by default the bundled sample
  val_root: null         # validation images kept elsewhere
  extra_roots: []        # more labelled folders to train on, in any layout: [DIR,DIR]
  val_fraction: 0.2      # the share split off when there are no validation images
  split_seed: 0          # decides that split
  group: null            # a regular expression; pictures whose paths give the same match stay on one side of it
  annotations: null      # a COCO, VIA or run-length file, where it cannot be found under the roots
  val_annotations: null
  split: val             # what evaluate scores: val, test or train
  layout: auto           # coco, yolo, labelme, voc, cityscapes, masks, via, geojson, imagej or rle
  mask_folder: null      # the name of the folder of masks, if it is unusual or there are several
  mask_suffix: null      # what the names of masks end in, such as _label, likewise
  masks: auto            # what mask values mean: binary, instances or classes
  background: auto       # the mask value that is not an object: a number or [r,g,b]
  void: auto             # the mask value to leave out of training: a number, [r,g,b] or null
  smoothed: auto         # class or id masks were resized with smoothing: true removes the fringes, auto asks
  inverted: auto         # a few masks are negatives of the rest: true turns them back, auto asks
  rle_order: auto        # whether run lengths go down columns or along rows
  classes: null          # names for numbered classes: [cat,dog], {1:cat,2:dog} or a label map file
  class_folders: auto    # each picture's folder names its objects' class; auto does so in MVTec's layout
  class_field: null      # the attribute that holds the class, in VIA, GeoJSON, ImageJ and run-length files
  only_classes: null     # train on these classes alone: [car,person]
  single_class: false    # train on all objects as one class
  min_area: auto         # drop objects of fewer pixels; auto drops only specks in lossy masks
  unlabelled: auto       # images without labels: skip or background; auto skips, except in YOLO sets
  unlisted: skip         # labelled images that train.txt or data.yaml leaves out: skip or train
  crowds: auto           # iscrowd annotations: ignore or objects; auto ignores them, and asks if they are most
  skip_bad: false        # go on without faulty files
  channels: null         # which channels to use, counted from 0: [0,2]; all by default
  intensity: auto        # auto stretches each deep picture by its own percentiles; [low,high] for calibrated ones
  image_size: auto       # resize the longer side to this many pixels
  short_side: auto       # and keep the shorter side within this
  scale: auto            # or resize every image by this factor

augment:
  hflip: 0.5             # probabilities
  vflip: 0.0
  rotate90: 0.0
  crop: auto             # train on windows of this many pixels, after resizing; null for whole images
  scale_jitter: auto     # 0.25 resizes by a random factor from 1/1.25 to 1.25
  colour: auto           # strength of brightness, contrast and colour-balance jitter
  crops_by_objects: auto # pictures with more objects give more crops; false goes by their area alone

model:
  name: maskrcnn_resnet50_fpn
  weights: auto          # coco, imagenet, none or a file; auto takes coco if it can be had, else imagenet
  engine: fast           # or torchvision, the stock forward pass
  compile: false         # torch.compile the backbone; needs a C compiler
  trainable_layers: auto # ResNet stages to train, counted from the top: 0 to 5
  anchor_sizes: auto     # five, in pixels, one for each pyramid level
  anchor_ratios: auto    # three, height over width
  proposals: auto        # per image, in training
  test_proposals: auto   # per image, in validation and prediction; null follows what each image holds
  box_rois: auto         # per image, for the box head
  positive_fraction: auto  # the share of those that may be objects
  mask_rois: auto        # per image, for the mask head (fast engine)
  max_detections: auto   # per image. Scoring takes 100, or more if the data has more; predict and export have no limit
  mask_pool: auto        # bins along a side of a mask RoI; its mask has twice as many cells. Stock has 14
  mask_margin: auto      # a mask may reach past its box by this share on each side (this and the next four need the fast engine)
  outline_head: auto     # draw outlines at full resolution; auto does so where the mask's grid would blur them
  pixel_classes: auto    # thin classes whose objects are the connected parts of a map of their pixels: [crack], or []
  balanced_rois: auto    # share training's RoIs more evenly among objects and classes
  quality_scores: auto   # a score also says how well the box and the mask fit

train:
  epochs: null           # the length of the run: the first limit reached ends it; an epoch covers the pictures' area
  max_steps: null
  max_minutes: null
  batch_size: auto       # images per optimiser step, over all GPUs together
  accumulate: 1          # split each GPU's share into this many passes; raised if memory is short
  optimizer: auto        # muon, adamw or sgd
  lr: auto
  backbone_lr_factor: auto
  weight_decay: auto
  warmup_steps: auto
  clip_norm: 5.0
  average: auto          # decay of the weight average; 0 keeps none
  repeat_threshold: auto # repeat images of classes seen in less than this share of images
  amp: auto              # true, false, bf16 or fp16; auto is on for GPUs and for CPUs with native bf16
  workers: auto          # loader processes for each GPU
  cache_gb: 32           # the most disk that decoded large pictures take in the cache folder; 0 keeps none
  validations: auto      # spread evenly, the last at the end
  val_time_share: 0.1    # skip validations along the way that would take more of the run than this
  patience: null         # stop after this many validations without a better score
  save_every_seconds: 300
  log_every_steps: 10

evaluate:
  scorer: hotcoco        # or pycocotools: the same figures, slower

predict:
  score_threshold: auto  # the one saved in the checkpoint; outside train and export it may go by class: {crack:0.3}
  amp: auto              # as train.amp, for validation, evaluate and predict; auto is on for GPUs and CPUs with native bf16
  min_objectness: 0.05   # weaker proposals are dropped unseen; 0 keeps them, as stock does, and is slower
  tile_size: auto        # for models trained on crops; null never tiles
  flip: false            # average with the mirrored image
  suppress_duplicates: auto  # drop an object that lies mostly on better ones; auto is as validation found best
  overlays: true
  masks: false           # also write instance-id masks, as a data set
  formats: []            # also write outlines for QuPath or Fiji: [geojson,imagej]

export:
  int8: false            # with format=onnx: a smaller and faster model, calibrated on training pictures

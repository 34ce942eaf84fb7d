# More accurate from COCO weights, for about 2.5 times the work. The fast engine does not cover its heads.
name: maskrcnn_resnet50_fpn_v2
engine: torchvision

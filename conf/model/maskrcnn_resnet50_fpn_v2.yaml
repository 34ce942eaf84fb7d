# More accurate from COCO weights, for more work.
name: maskrcnn_resnet50_fpn_v2

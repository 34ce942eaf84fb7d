name: maskrcnn_resnet50_fpn

type: resnet

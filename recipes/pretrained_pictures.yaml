# Fine-tune DINOv2 on a folder of photos for each class. Needs the extra `huggingface`:
#   train +experiment=pretrained_pictures data.path=flower_photos
# TensorFlow's flower_photos is such a folder. With the extra `timm`,
# model.name=timm/resnet18.a1_in1k takes a third of the time for an epoch.
data:
  type: images
  test: 0.2  # scored once, with the weights that validation chose
  flip: true  # a mirrored photo shows the same thing, which is not so for writing or scans

model:
  type: huggingface
  name: facebook/dinov2-small

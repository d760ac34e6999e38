# A class for each pixel: train +experiment=segmentation data.path=FOLDER
# The folder has images/ beside masks/. The settings suit cells under a microscope, such as those of
# Zheng, Wang, Wang and Liu (GPL-3.0, github.com/zxaoyou/segmentation_WBC), which do not ship.
epochs: 20

data:
  type: images
  test: 0.2
  flip: true  # a cell has no up or left
  rotate: 180

model: unet

task:
  type: segmentation
  metrics: [dice, iou, hausdorff, surface_distance, dice_per_class]  # the distances need scipy

# The loss of `shakespeare` in far less time, with a modern decoder and Muon:
#   train +experiment=shakespeare_muon data.path=tinyshakespeare.txt
defaults:
  - shakespeare

steps: 570
model: decoder
optimizer: muon

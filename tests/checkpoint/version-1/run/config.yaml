seed: 0
device: cpu
threads: 1
epochs: null
steps: 60
time_limit: null
objective:
  metric: valid/loss
  direction: auto
batch_size: 32
micro_batch_size: null
eval_every: 1epochs
log_every: 1epochs
task:
  type: classification
  loss: auto
  metrics: auto
data:
  type: table
  path: ${shipped:digits.csv}
  label: label
  valid: 0.2
  test: 0.0
  split_seed: 0
  ignore: []
  columns: {}
  decimal: auto
  normalize: true
model:
  type: mlp
  hidden:
  - 4
  dropout: 0.0
  activation: relu
  norm: none
  freeze: []
optimizer:
  type: adamw
  lr: 0.001
  weight_decay: 0.01
  clip_norm: null
  groups: []
  betas:
  - 0.9
  - 0.999
  eps: 1.0e-08
schedule:
  type: constant
  warmup: 0
sink:
  size: auto
  compile: false
  resident: auto
  prefetch: 2
precision:
  type: fp32
parallel:
  workers: 1
  nodes: 1
  node_rank: auto
  rendezvous: null
  token_file: null
  reproducible: false
checkpoint:
  every: 20
  keep: 3
  keep_every: null
  best: 0
  background: thread
  weights_only: false
  deduplicate: false
  key_file: null
  mirror: null
  metadata: {}
fault_tolerance:
  save_on_failure: true
  replace_workers: true
  repair: true
  rollback: true
  spares: auto
  hang_timeout: 2min
  slow_timeout: 1h
  join_timeout: 5min
  verify_every: 200
  max_recoveries: auto
  spike_factor: null
  skip_bad_batches: false
  shrink: false
  inject: []
callbacks:
  progress:
    every: 10s

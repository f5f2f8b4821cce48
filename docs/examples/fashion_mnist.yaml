# RigL at 90% on Fashion-MNIST. On Debian and Ubuntu: apt install dataset-fashion-mnist
model:
  type: mlp
  hidden: [300, 100]
data:
  type: idx
  path: /usr/share/datasets/fashion-mnist
optimizer:
  type: sgd
  momentum: 0.9
  weight_decay: 1e-4
schedules:
  lr: {type: cosine, init: 0.05, half_period: 100%}
sparsity:
  algorithm: rigl
  sparsity: 0.9
  distribution: erk
  update: {freq: 100, stop: 75%}
  drop_fraction: {type: cosine, init: 0.3, half_period: 75%}
epochs: 10
batch_size: 128

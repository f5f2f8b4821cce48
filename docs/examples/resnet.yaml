# RigL at 90% on a ResNet, whose convolutions compute only their kept weights. It trains on the bundled digits.
# For Fashion-MNIST, take the data section from fashion_mnist.yaml.
model:
  type: resnet
  channels: [64, 128]
  blocks: 1
data: digits
optimizer:
  type: sgd
  momentum: 0.9
  weight_decay: 5e-4
schedules:
  lr: {type: cosine, init: 0.1, half_period: 100%}
sparsity:
  algorithm: rigl
  sparsity: 0.9
  update: {freq: 20, stop: 75%}
  drop_fraction: {type: cosine, init: 0.3, half_period: 75%}
  exclude: ["stem.*", "head.*"]
sparse_layers: true
epochs: 5

# Prune a small CNN on the bundled digits from dense to 90%, with a warm-up and then a decay of the learning rate.
model:
  type: cnn
  dropout: 0.1
data: digits
optimizer:
  type: adamw
  weight_decay: 0.01
schedules:
  lr:
    type: sequential
    milestones: [10%]
    schedules:
      - {type: polynomial, init: 1e-4, final: 5e-3, stop: 10%, power: 1}
      - {type: cosine, init: 5e-3, half_period: 90%}
clip_grad_norm: 1.0
sparsity:
  algorithm: gmp
  sparsity: {type: polynomial, init: 0, final: 0.9, stop: 75%}
  update: {freq: 10, stop: 75%}
  exclude: ["conv1.*"]
epochs: 15

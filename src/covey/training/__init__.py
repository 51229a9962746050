"""The training loop, the learner, the optimiser, distillation, evaluation and checkpoints."""

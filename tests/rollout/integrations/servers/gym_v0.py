"""The environment that verifiers itself ships for reasoning-gym."""

import verifiers as vf


def load_environment(task):
    return vf.ReasoningGymEnv(task, num_train_examples=6, num_eval_examples=2)

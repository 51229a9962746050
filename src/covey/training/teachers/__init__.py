"""Teachers, which score the tokens that the policy is trained on."""

"""A batch's columns stay aligned with its completions, and know where they are filled."""

import pytest
import torch

from covey.objectives.batch import build_batch
from tests.helpers import table


@pytest.fixture
def batch():
    """Three completions of 2, 1 and 3 tokens. The sampler gave no log-prob for the last token."""
    mask, sampler = [[1, 1, 0], [0, 1, 0], [1, 1, 1]], [[-1, -2, 0], [0, -3, 0], [-4, -5, None]]
    return build_batch(table.groups([[0]] * 3, 3, mask, sampler))


def test_only_the_samplers_known_logprobs_start_filled(batch):
    assert batch.sampler.or_else(0.0).tolist() == [-1, -2, -3, -4, -5, 0]
    assert batch.is_filled(batch.sampler).tolist() == [True, True, False]
    assert not batch.old.filled.any()


def test_selecting_completions_copies_values_and_masks_together(batch):
    part = batch.select([2, 0])
    assert part.sampler.or_else(0.0).tolist() == [-4, -5, 0, -1, -2]
    part.old[part.token_index([1])] = batch.sampler[batch.token_index([0])]
    assert part.old.or_else(0.0).tolist() == [0, 0, 0, -1, -2]
    assert not batch.old.filled.any()


def test_dropping_a_completions_tokens_keeps_the_completion(batch):
    masked = batch.drop_tokens(torch.tensor([False, False, True]))
    assert (masked.lengths.tolist(), masked.sampler.values.tolist()) == ([2, 1, 0], [-1, -2, -3])

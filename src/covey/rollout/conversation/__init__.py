"""Chat requests to the policy: from messages to token ids, and from sampled ids to turns and transcripts."""

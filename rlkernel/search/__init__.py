"""The rollout loop: strategies, prompts, reading replies, money and rewards."""

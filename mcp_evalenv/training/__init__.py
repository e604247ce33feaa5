"""Episodes for reinforcement learning, and adapters that hand them to trainers."""

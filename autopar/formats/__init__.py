"""The files that users write: plans, clusters, DeepSpeed configs and model configs."""

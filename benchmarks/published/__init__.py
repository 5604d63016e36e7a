"""The models and the software of published training runs, as the estimator sees them."""

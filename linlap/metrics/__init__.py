"""Scores of predictions beside the plain network's, each with its standard error."""

from linlap.metrics.evaluation import Evaluation, Score
from linlap.metrics.scoring import score

__all__ = ["Evaluation", "Score", "score"]
